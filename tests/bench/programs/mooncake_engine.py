"""The side of Mooncake's transfer engine, over TCP. See contender.py."""

import contender
from mooncake.engine import TransferEngine


class Engine:
    def __init__(self, memory):
        self.memory, self.engine = memory, TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(memory.address, memory.size) == 0

    def card(self):
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.address

    def reach(self, card):
        self.far_name, self.far_address = card

    def action(self, way, size):
        transfer = getattr(self.engine, f"transfer_sync_{way}")

        def act():
            assert transfer(self.far_name, self.memory.address, self.far_address, size) == 0

        return act


contender.serve(Engine)
