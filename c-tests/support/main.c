/* Runs the cases that the arguments name, each in a process of its own.
 *
 *     ferrule run --netdev lo -- verbs-tests [--list] [TOPIC | TOPIC.CASE]...
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { MAX_CASES = 1024, CASE_LIMIT_SECONDS = 60 };

static struct test_case {
	char name[128];
	void (*run)(void);
} cases[MAX_CASES];
static size_t case_count;

void register_case(const char *file, const char *name, void (*run)(void))
{
	CHECK(case_count < MAX_CASES);
	struct test_case *test = &cases[case_count++];
	const char *topic = basename(file);
	snprintf(test->name, sizeof(test->name), "%.*s.%s", (int)strcspn(topic, "."), topic, name);
	test->run = run;
}

static bool matches(const struct test_case *test, const char *pattern)
{
	size_t length = strlen(pattern);
	return strncmp(test->name, pattern, length) == 0 &&
	       (length == 0 || test->name[length] == '\0' || test->name[length] == '.');
}

static bool list_case(const struct test_case *test)
{
	return puts(test->name) >= 0;
}

static bool run_case(const struct test_case *test)
{
	int64_t start = now_ms();
	pid_t child = fork();
	CHECK(child >= 0);
	if (child == 0) {
		alarm(CASE_LIMIT_SECONDS);
		test->run();
		exit(EXIT_SUCCESS);
	}

	int status;
	CHECK_EQ(waitpid(child, &status, 0), child);
	if (WIFSIGNALED(status))
		fprintf(stderr, "%s: %s\n", test->name, strsignal(WTERMSIG(status)));
	printf("%-4s %s (%d ms)\n", status ? "FAIL" : "ok", test->name, (int)(now_ms() - start));
	return status == 0;
}

/* An empty pattern matches every case, and one that matches none is a failure. */
static bool visit_matches(const char *pattern, bool (*visit)(const struct test_case *))
{
	bool found = false, passed = true;
	for (size_t i = 0; i < case_count; i++) {
		if (matches(&cases[i], pattern)) {
			found = true;
			passed &= visit(&cases[i]);
		}
	}
	if (!found)
		fprintf(stderr, "no topic or case is named %s: see --list\n", pattern);
	return found && passed;
}

int main(int argc, char **argv)
{
	/* A child would print again whatever was still buffered at the fork. */
	setlinebuf(stdout);

	bool list = argc > 1 && strcmp(argv[1], "--list") == 0;
	bool (*visit)(const struct test_case *) = list ? list_case : run_case;
	int first = list ? 2 : 1;

	bool passed = first < argc || visit_matches("", visit);
	for (int i = first; i < argc; i++)
		passed &= visit_matches(argv[i], visit);
	return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
