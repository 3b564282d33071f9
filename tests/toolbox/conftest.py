from decimal import Decimal

import pytest

from surecall import Injected, tool
from tests.toolbox.mock_model import RUN_METHODS


@pytest.fixture(params=RUN_METHODS)
def run_toolbox(request):
    """Each of the four run methods, called as `run_toolbox(toolbox, model, messages, **options)`."""
    return RUN_METHODS[request.param]


@pytest.fixture
def payments():
    """The (order_id, amount) of each executed call of `refund_tool`."""
    return []


@pytest.fixture
def refund_tool(payments):
    @tool(confirm=True, permission="orders:write", timeout=10)
    def refund(order_id: str, amount: Decimal, account: Injected[str] = "") -> str:
        payments.append((order_id, amount))
        return "paid"

    return refund
