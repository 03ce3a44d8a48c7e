# %% [markdown]
# # Ratings
#
# 400 simulated viewers each rate about 30 of 150 films. Three tastes decide their liking, which
# is then cut into one to five stars.

# %%
import matplotlib.pyplot as plt
import numpy as np

import qmix

rng = np.random.default_rng(0)
liking = rng.normal(size=(400, 3)) @ rng.normal(size=(3, 150)) / 1.5 + rng.normal(size=150) / 2
stars = 1 + np.digitize(liking + 0.5 * rng.normal(size=liking.shape), [-1.8, -0.8, 0.2, 1.2])
seen = rng.random(stars.shape) < 0.2

result = qmix.complete(*np.nonzero(seen), stars[seen])
result

# %% [markdown]
# The filled table, beside the ratings that were hidden. Viewers and films are sorted by a taste.

# %%
filled = result.predict(*np.indices(stars.shape).reshape(2, -1)).reshape(stars.shape)
left, _, right = np.linalg.svd(liking - liking.mean(0))
order = np.ix_(np.argsort(left[:, 0]), np.argsort(right[0]))
tables = {"seen": np.where(seen, stars, np.nan), "predicted": filled, "all": stars}
for axes, (title, table) in zip(plt.subplots(1, 3, figsize=(9, 4))[1], tables.items()):
    axes.imshow(table[order], vmin=1, vmax=5, aspect="auto", interpolation="nearest")
    axes.set(title=title, xticks=[], yticks=[])
plt.show()

for name, guess in (("film means", np.nanmean(tables["seen"], 0)), ("qmix", filled)):
    print(f"{name}: off by {np.sqrt(np.mean((guess - stars)[~seen] ** 2)):.2f} stars")

# %% [markdown]
# Each prediction is a whole distribution, so it can be checked: of the hidden ratings that get
# five stars with some probability, about that share should have them.

# %%
chance = result.predict_proba(*np.nonzero(~seen))[:, -1]
groups = np.minimum(10 * chance, 9).astype(int)
means = [np.bincount(groups, v) / np.bincount(groups) for v in (chance, stars[~seen] == 5)]
plt.plot([0, 1], [0, 1], "k:", *means, "o")
plt.gca().set(xlabel="predicted chance of five stars", ylabel="observed share")
plt.show()

result.recommend(0, 5)
