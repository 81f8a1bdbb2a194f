"""Use the classifier in a scikit-learn grid search, and as a pipeline's feature extractor."""

import pickle

from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import vgcn

digits = vgcn.load_dataset("digits")
images, y = digits.images[:600], digits.y[:600]
model = vgcn.VGCNClassifier(epochs=4, random_state=0)

search = GridSearchCV(model, {"n_segments": [4, 64]}, cv=2).fit(images, y)
best = pickle.loads(pickle.dumps(search.best_estimator_))
print(search.best_params_, "embeddings:", best.transform(images[:5]).shape)

# As an intermediate pipeline step, the classifier outputs its embeddings.
invert = FunctionTransformer(lambda batch: 255 - batch)
pipeline = make_pipeline(invert, model, KNeighborsClassifier())
print(f"accuracy {cross_val_score(pipeline, images, y, cv=2).mean():.3f}")
