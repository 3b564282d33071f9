"""A scripted engine that keeps the requests that it receives."""

from surecall.testing import ScriptedEngine


class RecordingEngine(ScriptedEngine):
    def __init__(self, replies, **options):
        super().__init__(replies, **options)
        self.requests = []

    def generate(self, request, cancel_event):
        self.requests.append(request)
        return super().generate(request, cancel_event)
