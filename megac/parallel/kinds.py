"""The core's numbers for collectives, and for the ways in which a tensor or its gradient moves among tensor ranks."""

from enum import IntEnum

Collective = IntEnum("Collective", "ALL_SUM ALL_MAX ALL_GATHER REDUCE_SCATTER BROADCAST SEND RECEIVE", start=0)
Crossing = IntEnum("Crossing", "STAY ADD_UP JOIN TAKE_SLICE ADD_UP_SLICE", start=0)
