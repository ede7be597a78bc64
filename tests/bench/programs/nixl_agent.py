"""NIXL's side, with its UCX backend. See contender.py."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

import contender

# The package itself would import PyTorch.
package = importlib.util.find_spec("nixl_cu12")
bindings = PathFinder.find_spec("_bindings", package.submodule_search_locations)
nixl = importlib.util.module_from_spec(bindings)
bindings.loader.exec_module(nixl)


class Agent:
    def __init__(self, memory):
        self.memory = memory
        config = nixl.nixlAgentConfig()
        # Only the end that offers memory: the worker makes its own progress as it polls.
        config.useProgThread = bool(sys.argv[3:])
        config.pthrDelay = 0
        self.agent = nixl.nixlAgent(str(os.getpid()), config)
        self.agent.createBackend("UCX", {})
        whole = [(memory.address, memory.size, 0, "")]
        self.agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, whole))

    def card(self):
        return self.agent.getLocalMD().hex(), self.memory.address

    def reach(self, card):
        metadata, self.far_address = card
        self.far_name = self.agent.loadRemoteMD(bytes.fromhex(metadata))

    def action(self, way, size):
        here, there = (
            nixl.nixlXferDList(nixl.DRAM_SEG, [(address, size, 0)])
            for address in (self.memory.address, self.far_address)
        )
        operation = nixl.NIXL_WRITE if way == "write" else nixl.NIXL_READ
        request = self.agent.createXferReq(operation, here, there, self.far_name)
        post, status_of = self.agent.postXferReq, self.agent.getXferStatus
        done = nixl.NIXL_SUCCESS

        # A failure raises an exception.
        def act():
            status = post(request)
            while status != done:
                status = status_of(request)

        return act


contender.serve(Agent)
