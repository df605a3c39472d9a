"""What the MLflow server prints. Its own process imports this, as `server_log.json` tells it to."""

import logging


class WithoutAssistantRace(logging.Filter):
    """Each page load makes MLflow try to import its optional login module, while the request of its
    assistant panel reads that module half imported. Nothing of a study's pages depends on it."""

    def filter(self, record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        return not (isinstance(error, AttributeError) and error.name == "is_auth_enabled")
