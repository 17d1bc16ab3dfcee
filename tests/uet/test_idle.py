"""What Ferrule does with idle PDCs. One test has both roles, so that they sleep together."""

from initiator import Initiator
from link import PATIENCE
from program import SUCCESS
from wire import Code, Control, Cp

FORGOTTEN_AFTER = 20


def test_idle_pdcs_are_closed_and_not_forgotten(link, program, qp, initiator, target):
    initiator.write(0, b"first")
    assert initiator.finish() == [Code.OK]
    assert qp.complete("write", 5) == SUCCESS

    link.run_until(lambda: target.closed)
    program.await_count("pdcs_closed", 1)
    link.run_until(lambda: initiator.is_closed, FORGOTTEN_AFTER + PATIENCE)
    assert link.seen(Control, kind=Cp.CLOSE_REQUEST)
    program.await_count("pdcs_closed", 2)

    initiator = Initiator(link, pdcid=2)
    initiator.write(0, b"second")
    assert initiator.finish() == [Code.OK]
    assert qp.complete("write", 6) == SUCCESS
    assert target.memory[:6] == b"second"
    assert program.lines() == []
