"""Rejax's side of the speed benchmark, on gymnax's CartPole."""

import jax
import rejax
from protocol import main, throughput, time_to_solve


class Training:
    """Rejax's own training iteration in a compiled loop, without its evaluation."""

    def __init__(self, seed, **config):
        self.algorithm = algorithm = rejax.PPO.create(env="CartPole-v1", **config)
        self.state = algorithm.init_state(jax.random.PRNGKey(seed))
        # Python numbers in the first state would make the second call compile again.
        self.state = jax.tree.map(lambda x: jax.numpy.asarray(x, jax.numpy.asarray(x).dtype), self.state)
        self.loop = jax.jit(
            lambda state, count: jax.lax.fori_loop(0, count, lambda _, x: algorithm.train_iteration(x), state)
        )
        self.greedy = jax.jit(
            lambda weights, x: algorithm.actor.apply(weights, x[None], method="_action_dist").mode()[0]
        )

    def __call__(self, steps):
        count = -(-steps // self.algorithm.iteration_size)
        self.state = jax.block_until_ready(self.loop(self.state, count))
        return count * self.algorithm.iteration_size


def ppo(num_envs):
    shape = {"num_envs": num_envs, "num_steps": 128, "num_epochs": 4, "num_minibatches": 4, "max_grad_norm": 0.5}
    return throughput(Training(0, agent_kwargs={"activation": "tanh"}, **shape), 409_600, warm_up=1)


def solve(seed):
    training = Training(seed)
    return time_to_solve(training, lambda observation: training.greedy(training.state.actor_ts.params, observation))


main({"ppo-in-graph": ppo, "solve": solve})
