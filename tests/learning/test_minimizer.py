import keras
import pytest
from scripted import Scripted, quick_fit

import tfagents_lite as rl
from tfagents_lite.learning.minimizer import build_optimizer

OPTIONS = {"Adam": {"amsgrad": True}, "RMSprop": {"momentum": 0.5, "centered": True}, "SGD": {"momentum": 0.5}}
KINDS = [
    name
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and not name.endswith("Optimizer")
]


@pytest.mark.parametrize("loss_scaling", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_each_slot_is_traced_to_the_weight_that_keras_made_it_for(name, loss_scaling):
    made = {}

    class Noting(getattr(keras.optimizers, name)):
        def add_variable_from_reference(self, reference_variable, name=None, **options):
            slot = super().add_variable_from_reference(reference_variable, name, **options)
            made[id(slot)] = id(reference_variable), name
            return slot

    alike = [("kernel", [2, 2]), ("kernel_2", [2, 2]), ("kernel", [2, 3]), ("kernel", [2, 2]), ("kernel", [2])]
    layer = keras.Layer(name="dense")
    weights = [layer.add_weight(shape, name=weight_name) for weight_name, shape in alike]
    optimizer = Noting(use_ema=True, gradient_accumulation_steps=2, **OPTIONS.get(name, {}))
    slots = build_optimizer(keras.optimizers.LossScaleOptimizer(optimizer) if loss_scaling else optimizer, weights)
    assert made and {key: (id(weight), kind) for key, (weight, kind) in slots.items()} == made


def test_an_agent_that_was_given_another_agents_optimizer_can_be_loaded(tmp_path):
    quick_fit(Scripted(), optimizer=quick_fit(Scripted()).optimizer).save(tmp_path / "agent.keras")
    assert int(rl.load(tmp_path / "agent.keras").optimizer.iterations) == 1


def test_our_adam_is_found_under_the_module_that_older_files_name():
    saved = {"module": "tfagents_lite.learning.adam", "class_name": "Adam", "registered_name": "tfagents_lite>Adam"}
    assert keras.saving.deserialize_keras_object(saved | {"config": {"epsilon": 0.5}}).epsilon == 0.5
