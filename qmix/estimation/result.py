import dataclasses
class FitWarning(UserWarning): pass
class Fit:
    def __init__(self,**k): self.__dict__.update(k)
    @property
    def converged(self): return self.status=='converged'
def load(): pass
