"""The online rivals of the OMMA poster. Each is used like `layers.OMMA`.

Import this module before you load a saved one.
"""

from keras_eum.baselines._counting import OFO, Greedy
from keras_eum.baselines._online_frank_wolfe import OnlineFrankWolfe

__all__ = ["OFO", "Greedy", "OnlineFrankWolfe"]
