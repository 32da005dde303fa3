import pytest

from uopc.lowering.compat.patching import replace_attributes


def test_own_and_inherited_attributes_are_restored_after_an_error():
    class Base:
        inherited = 1

    class Derived(Base):
        own = 2

    with pytest.raises(ValueError, match=r"\(3, 4\)"), replace_attributes(Derived, inherited=3, own=4):
        raise ValueError((Derived.inherited, Derived.own))
    assert Derived.own == 2 and "inherited" not in vars(Derived)
