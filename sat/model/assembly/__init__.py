"""How a model's mixins are put together: their order, what each owns, and the shortcuts that they allow."""
