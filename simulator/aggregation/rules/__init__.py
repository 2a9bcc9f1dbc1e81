"""How a cohort's updates become one: the mean, or a rule that withstands some false ones."""

from simulator.aggregation.rules.aggregator import Averaging
from simulator.aggregation.rules.bulyan import Bulyan
from simulator.aggregation.rules.centered_clipping import CenteredClipping
from simulator.aggregation.rules.custom import CustomAggregator
from simulator.aggregation.rules.fltrust import FlTrust
from simulator.aggregation.rules.geometric_median import GeometricMedian
from simulator.aggregation.rules.krum import Krum
from simulator.aggregation.rules.median import Median, TrimmedMean

AGGREGATORS = {
    "mean": Averaging,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
    "multi_krum": Krum,
    "bulyan": Bulyan,
    "geometric_median": GeometricMedian,
    "centered_clipping": CenteredClipping,
    "fltrust": FlTrust,
    "custom": CustomAggregator,
}
