"""Tables in the forms that others load: AITER's files, and C++."""
