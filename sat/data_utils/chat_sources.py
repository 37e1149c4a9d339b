"""Tells from its first record whether a source holds chats, for a run that must know before it reads the data."""

from collections.abc import Callable, Iterable

from sat.data_utils.conversation_encoder import ConversationEncoder
from sat.data_utils.conversations import CONVERSATION_COLUMNS, SIDES, Conversation
from sat.data_utils.formats.tables import Columns
from sat.data_utils.generated_prompts import GENERATED
from sat.data_utils.records import Record, read_records
from sat.data_utils.sources import RECORD_FORMATS, Source, find_files
from sat.errors import DataError
from sat.tokenization import Tokenizer


def uses_chat_template(sources: Iterable[Source], tokenizer: object, read: Callable[[Record], Conversation]) -> bool:
    """Return whether any source begins with a record that goes through the tokenizer's chat template.

    `read` is the task's reader of a record. A source that it cannot read counts as no chat: if that is a mistake in
    the data, opening the source will report it.
    """
    if not isinstance(tokenizer, Tokenizer) or not tokenizer.chat_template:
        return False
    encoder = ConversationEncoder(tokenizer, None)
    for source in sources:
        try:
            first = _first_record(source)
            if first is not None and encoder.uses_template(read(first)):
                return True
        except DataError:
            continue
    return False


def _first_record(source: Source) -> Record | None:
    if isinstance(source, str) and source in GENERATED:
        return Record(GENERATED[source]((0.0, 1.0))[0], 0, source)
    file = find_files(source)[0].as_records()
    if file.format not in RECORD_FORMATS:
        return None
    return next(iter(read_records(file, Columns((*CONVERSATION_COLUMNS, *SIDES)))), None)
