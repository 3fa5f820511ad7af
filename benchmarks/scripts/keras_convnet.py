"""Fit and evaluate a small convolutional classifier."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
images = np.random.rand(6400, 28, 28, 1).astype("float32")
labels = images[:, :10, :, 0].sum(2).argmax(1)
blocks = [
    x for n in (32, 64) for x in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())
]
model = keras.Sequential(
    [keras.Input((28, 28, 1)), *blocks, layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]
)
model.compile(
    "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
)
model.fit(images, labels, batch_size=128, epochs=2, validation_split=0.2, verbose=0)
print(np.round(model.evaluate(images[:1280], labels[:1280], batch_size=128, verbose=0), 2))
