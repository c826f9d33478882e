/* The frame of a program that runs one named trial: PROGRAM TRIAL ADDRESS. Exit status 0 is a pass. */
#pragma once
#include "rdmacm_common.h"

struct trial {
    const char *name;
    void (*run)(void);
};
#define TRIAL(name) {#name, name}

static inline int run_trial(const struct trial *trials, size_t count, int argc, char **argv) {
    setlinebuf(stdout);
    for (size_t at = 0; at < count; at++) {
        if (argc == 1)
            puts(trials[at].name);
        if (argc == 3 && !strcmp(argv[1], trials[at].name)) {
            use_host(argv[2]);
            trials[at].run();
            return 0;
        }
    }
    return argc == 1 ? 0 : 2;
}

/* A call that runs on a thread of its own. */
struct task {
    int (*call)(struct task *);
    void *argument;
    struct rdma_cm_event *event;
    int result, error;
    atomic_int thread_id, is_done;
    pthread_t thread;
};

static inline void *run_task(void *argument) {
    struct task *task = argument;
    task->thread_id = gettid();
    task->result = task->call(task);
    task->error = errno;
    task->is_done = true;
    return NULL;
}

static inline void start(struct task *task, int (*call)(struct task *), void *argument) {
    *task = (struct task){.call = call, .argument = argument};
    OK(pthread_create(&task->thread, NULL, run_task, task));
}

/* The call's result, with its errno. */
static inline int finish(struct task *task) {
    OK(pthread_join(task->thread, NULL));
    errno = task->error;
    return task->result;
}

/* Returns once the task sleeps in a kernel function whose name contains `place`. */
static inline void wait_until_in(struct task *task, const char *place) {
    for (char path[64], function[128] = ""; !strstr(function, place); usleep(2000)) {
        CHECK(!task->is_done);
        sprintf(path, "/proc/self/task/%d/wchan", task->thread_id);
        FILE *file = fopen(path, "r");
        if (file && !fgets(function, sizeof function, file))
            function[0] = 0;
        if (file)
            fclose(file);
    }
}

static inline int fetch(struct task *task) {
    return rdma_get_cm_event(task->argument, &task->event);
}

static inline void start_blocked_fetch(struct task *task, struct rdma_event_channel *channel) {
    start(task, fetch, channel);
    wait_until_in(task, "ucma_get_event");
}
