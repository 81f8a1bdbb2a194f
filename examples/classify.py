"""Train, save, predict and explain, with string labels."""

import numpy as np

import vgcn

digits = vgcn.load_dataset("digits")
images, labels = digits.images, np.where(digits.y % 2, "odd", "even")

model = vgcn.VGCNClassifier(epochs=4, random_state=0).fit(images[:1400], labels[:1400])
model.save("parity")

model = vgcn.load_model("parity")
print(f"accuracy {model.score(images[1400:], labels[1400:]):.3f}")
explanation = model.explain(images[1400])
print(explanation, "strongest region:", explanation.contributions.argmax())
explanation.save("explanation.png")
