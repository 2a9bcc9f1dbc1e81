/* See sources_hash in library.py. */
const int sources_hash = SOURCES_HASH;
