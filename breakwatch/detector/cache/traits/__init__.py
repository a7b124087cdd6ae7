"""The ways in which an endpoint can cache otherwise than the simplest model. The judge has no branch for any of them.

The row of `core.causes` that a trait's `case` names has its fix.
"""

from breakwatch.detector.cache.traits import given, learned  # fills `TRAITS`, in the order in which they are tried
from breakwatch.detector.cache.traits.learned import LARGEST_MINIMUM, advice_terms, varying_fields
from breakwatch.detector.cache.traits.trait import TRAITS, Shortfall, Trait
