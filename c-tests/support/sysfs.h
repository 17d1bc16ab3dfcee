/* Reading the first device's files. */
#pragma once

#include "check.h"

#define CLASS "/sys/class/infiniband"
#define DEVICE "/sys/devices/virtual/infiniband/ferrule0"
#define PORT_FILE(name) CLASS "/ferrule0/ports/1/" name

#define CHECK_TEXT(actual, expected) check_text(__FILE__, __LINE__, actual, expected)

/* These give a file's line without its newline, which lasts until the next call. */
const char *line_at(int fd);
const char *line_in(int folder, const char *path);
const char *line_of(const char *path);

uint64_t number_of(const char *path);

void check_text(const char *file, int line, const char *actual, const char *expected);
