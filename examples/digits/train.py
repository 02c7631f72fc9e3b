"""Trains a classifier on the handwritten digits that come with scikit-learn."""

import argparse
import pickle

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0)
model = MLPClassifier(learning_rate_init=args.lr, batch_size=32, random_state=0)
for epoch in range(1, args.epochs + 1):
    model.partial_fit(train_x, train_y, classes=range(10))
    print(f"epoch {epoch}: loss {model.loss_:.3f}, accuracy {model.score(test_x, test_y):.3f}")

with open("model.pkl", "wb") as file:
    pickle.dump(model, file)
