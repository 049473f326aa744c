"""What decides for an export. A state comes with each call, and the next one goes back."""

import logging

from keras_eum._service.deciders.base import Decider
from keras_eum._service.deciders.rebuilt import Adapting, FixedRule, omma_from
from keras_eum._service.deciders.signatures import BySignatures
from keras_eum._service.export import Export

_log = logging.getLogger(__name__)


def decider_for(export: Export) -> Decider:
    if "decide" not in export.signatures:
        return FixedRule(export) if export.manifest else Decider(export)
    if (omma := omma_from(export.omma_config)) is not None:
        return Adapting(export, omma)
    decider = BySignatures(export)
    _log.warning("The network will run inside each transaction, since %s", decider.limit)
    return decider
