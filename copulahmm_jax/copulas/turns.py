"""Moved to `rosenblatt`."""

from copulahmm_jax.copulas import rosenblatt

Turns = rosenblatt.ConditionalCDFs
normal_turns = rosenblatt.normal_conditional_cdfs
