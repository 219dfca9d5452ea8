"""Runs a scikit-learn search on joulepace's workers. It needs: pip install scikit-learn"""

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import joulepace

joulepace.register_joblib()
search = GridSearchCV(SVC(), {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001]}, n_jobs=-1)
with joblib.parallel_config(backend="joulepace"):
    search.fit(*load_digits(return_X_y=True))
print(f"{search.best_params_} reads {search.best_score_:.1%} of the digits")
