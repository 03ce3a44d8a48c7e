from qmix.models.ratings.fit import complete as complete
from qmix.models.ratings.result import Completion as Completion
