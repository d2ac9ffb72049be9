"""Tests of the alias tables for discrete distributions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samplecx.compiler.codegen import alias


@given(st.lists(st.lists(st.floats(1e-12, 1), min_size=1, max_size=9), min_size=1, max_size=4))
def test_alias_tables_reproduce_the_outcome_probabilities(weights):
    distribution = np.repeat(np.arange(len(weights)), list(map(len, weights)))
    probability = np.concatenate([np.divide(row, sum(row)) for row in weights])
    sizes = alias.compute_block_sizes(distribution, len(weights))
    tables, actual = alias.build_alias_tables(distribution, probability, sizes), np.zeros(len(distribution))
    acceptance, size = tables.thresholds.view(np.uint64) / 2.0**64, np.repeat(sizes, sizes)
    np.add.at(actual, tables.primary, acceptance / size)
    np.add.at(actual, tables.alias, (1 - acceptance) / size)
    assert actual == pytest.approx(probability, abs=1e-15)
