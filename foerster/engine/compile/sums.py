"""Another name for `tape.total`."""

from foerster.engine.compile.tape import total as total
