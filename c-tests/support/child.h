/* More processes for a case, each with a channel to the process that started it. */
#pragma once

#include <sys/types.h>

#include "check.h"

struct child {
	pid_t pid;
	int channel;
};

/* Forks, and runs `body`. Start children before opening a device, and they inherit nothing of it.
 */
struct child child_start(void (*body)(int channel, int argument), int argument);
/* Waits for the child, which must succeed. */
void child_join(struct child child);
void child_kill(struct child child);
/* Waits for a child that kills itself. */
void child_join_killed(struct child child);
/* Sends SIGSTOP, and returns once it has taken effect. */
void child_stop(struct child child);
void child_continue(struct child child);

/* Memory that children started later share with this process. It starts as zeros. */
void *shared_new(size_t length);

/* For a child of root's. */
void become_nobody(void);

/* Pass a variable, whole. */
#define TELL(channel, variable) tell(channel, &(variable), sizeof(variable))
#define HEAR(channel, variable) hear(channel, &(variable), sizeof(variable))
void tell(int channel, const void *data, size_t length);
void hear(int channel, void *data, size_t length);

/* Say, and await, that a step is done. */
void tell_done(int channel);
void hear_done(int channel);

void tell_fd(int channel, int fd);
int hear_fd(int channel);
