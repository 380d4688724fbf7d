"""XGBoost with lossc's Tweedie objective, against its built-in one."""

import numpy as np
import xgboost
from sklearn.datasets import load_diabetes

from lossc import losses
from lossc.boosting import objective

features, progression = load_diabetes(return_X_y=True)
data = xgboost.DMatrix(features, progression / 100, base_margin=np.zeros(len(features)))
built_in = {"objective": "reg:tweedie", "tweedie_variance_power": 1.3}

models = [
    xgboost.train({"max_depth": 3}, data, 30, obj=objective(losses.tweedie_loss, power=1.3)),
    xgboost.train({"max_depth": 3} | built_in, data, 30),
]
ours, theirs = (model.predict(data, output_margin=True) for model in models)
start, end = (losses.tweedie_loss(x, data.get_label(), 1.3) for x in (0 * ours, ours))
print(f"loss {start:.4f} -> {end:.4f}; largest gap {np.abs(ours - theirs).max():.1e}")
