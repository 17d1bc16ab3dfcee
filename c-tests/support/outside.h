/* What a user does beside a running program: choosing settings, typing commands, reading stderr. */
#pragma once

#include <sys/types.h>

#include "check.h"

/* Sets FERRULE_<name>. It counts only before the process first lists the devices. */
void use_setting(const char *name, const char *value);

/* Runs a shell command, with `ferrule` and `ip` on its path. It must succeed. */
__attribute__((format(printf, 1, 2))) void shell(const char *format, ...);

/* What `ferrule stats` shows. */
int64_t counter(pid_t pid, const char *name);

/* Connects as a local peer does, to the first process on 127.0.0.1. */
int connect_to_first_slot(void);

/* Sends stderr to a file from now on. It is shown when the process exits. */
void record_messages(void);

/* The lines that have come since the last look. */
int count_messages(void);

/* Checks that the next line has `format`'s text, in which each '*' stands for anything. */
#define EXPECT_MESSAGE(...) expect_message(__FILE__, __LINE__, __VA_ARGS__)
#define EXPECT_NO_MESSAGE() CHECK_EQ(count_messages(), 0)

__attribute__((format(printf, 3, 4))) void expect_message(const char *file, int line,
							  const char *format, ...);
