/* Stopping a thread inside the device, as when it is preempted or its memory is swapped out. Here
 * it stops at a page fault, and the handler is the rest of the program. */
#pragma once

#include "buffer.h"

/* The next access to the page does `meanwhile` first. */
void stall_at(void *page, void (*meanwhile)(void));
/* This thread's next system call with that number and argument does `meanwhile`. Neither it nor any
 * later one like it is made. */
void stall_in_call(int number, int argument, uint32_t value, void (*meanwhile)(void));
/* Checks that it has happened. */
void check_stalled(void);

/* Does `meanwhile` in the middle of posting a receive, which holds the queue pair and sends
 * nothing. */
void stall_in(struct ibv_qp *qp, const struct buffer *buffer, void (*meanwhile)(void));
