"""Any Keras layer or model can turn observations into features. It is trained, saved and exported with the agent."""

import keras

import tfagents_lite as rl

# Blackjack's observation is a Tuple of three Discrete spaces, which arrive one-hot.
hand, dealer, ace = keras.Input((32,)), keras.Input((11,)), keras.Input((2,))
own_cards = keras.layers.Dense(32, "gelu")(keras.layers.Concatenate()([hand, ace]))
features = keras.layers.LayerNormalization()(keras.layers.Concatenate()([own_cards, dealer]))

agent = rl.PPO(seed=0, encoder=keras.Model((hand, dealer, ace), features), hidden_units=(32,))
agent.fit("Blackjack-v1", steps=50_000, epochs=5)
agent.summary()
print("With 20 against a dealer's 6:", ["stick", "hit"][agent.predict((20, 6, 0))])
