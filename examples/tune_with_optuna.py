"""Searches PPO's settings with Optuna, and stops the trials that fall behind. It needs `pip install optuna`."""

import keras
import optuna

import tfagents_lite as rl

ENV, STEPS, TRIALS = "Acrobot-v1", 50_000, 12


class Prune(keras.callbacks.Callback):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial

    def on_epoch_end(self, epoch, logs=None):
        self.trial.report(logs["val_episode_return"], epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


def objective(trial):
    # Trials that differ only in rates and weights share one compiled program.
    agent = rl.PPO(
        seed=trial.number,
        learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
        gae_lambda=trial.suggest_float("gae_lambda", 0.8, 1.0),
        entropy_weight=trial.suggest_float("entropy_weight", 1e-4, 0.1, log=True),
    )
    history = agent.fit(ENV, STEPS, epochs=5, validation_env=ENV, callbacks=[Prune(trial)], verbose=0)
    return history.history["val_episode_return"][-1]


def main():
    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(n_startup_trials=3)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, TRIALS)
    # The best trial was also lucky, so try its settings on new seeds, beside the defaults.
    print(study.best_params)
    print(rl.compare({"tuned": rl.PPO(**study.best_params), "defaults": rl.PPO()}, ENV, STEPS, seeds=range(100, 103)))


if __name__ == "__main__":
    main()
