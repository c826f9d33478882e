/* The two ends of a stream that ends in one way or another. The environment's PORT is where they meet. */
#include "rdmacm_trial.h"
#include "rsocket_common.h"

/* It fits the default buffers, so a write does not wait for the peer. */
static char bytes[60000];

static struct sockaddr *meeting_point(void) {
    ((struct sockaddr_in *)host_address)->sin_port = htons(atoi(getenv("PORT")));
    return host_address;
}

/* Says how many bytes came, and how the stream ended. */
static int receive_all(bool awaits_hangup) {
    static char expected[sizeof bytes];
    size_t count = 0;
    ssize_t length;
    int listener = new_socket();
    OK(rbind(listener, meeting_point(), host_length()));
    OK(rlisten(listener, 1));
    int fd = raccept(listener, NULL, NULL);
    CHECK(rwrite(fd, "x", 1) == 1);
    for (char piece[4096]; (length = rread(fd, piece, sizeof piece)) > 0; count += length) {
        CHECK(count + length <= sizeof bytes);
        memcpy(bytes + count, piece, length);
        if (count + length == sizeof bytes)
            puts("all has come");
    }
    int error = length ? errno : 0;
    fill_pattern(expected, count);
    OK(memcmp(bytes, expected, count));
    if (awaits_hangup)
        CHECK(events_of(fd, 0, 20000) & POLLHUP);
    int polled = events_of(fd, POLLIN, 0);
    printf("%zu bytes, then %s%s\n", count, error ? strerrorname_np(error) : "the end",
           polled & POLLERR ? ", and POLLERR" : "");
    return fd;
}

static void receive(void) {
    receive_all(false);
}

static void receive_until_hangup(void) {
    receive_all(true);
}

static void receive_without_goodbye(void) {
    int fd = receive_all(false);
    CHECK(events_of(fd, POLLIN, 0) & POLLHUP);
    CHECK(number(fd, SOL_SOCKET, SO_ERROR) == ECONNRESET && number(fd, SOL_SOCKET, SO_ERROR) == 0);
    FAILS(rwrite(fd, "x", 1), ECONNRESET);
}

/* Connects, and writes once it is given a line. */
static int send_on_cue(void) {
    int fd = new_socket();
    OK(rconnect(fd, meeting_point(), host_length()));
    CHECK(rread(fd, bytes, 1) == 1);
    fill_pattern(bytes, sizeof bytes);
    puts("connected");
    CHECK(getchar() == '\n');
    CHECK(rsend(fd, bytes, sizeof bytes, 0) == sizeof bytes);
    puts("written");
    return fd;
}

static void send_and_exit(void) {
    send_on_cue();
    exit(0);
}

/* `_exit` runs no code of the library's, so the shutdown itself must have delivered. */
static void shut_down_and_exit(void) {
    OK(rshutdown(send_on_cue(), SHUT_WR));
    _exit(0);
}

static int last_words;

static void send_the_rest(void) {
    CHECK(rsend(last_words, bytes + 1, sizeof bytes - 1, 0) == sizeof bytes - 1);
    puts("written");
}

/* The handler is registered before the library has done anything. */
static void send_from_an_exit_handler(void) {
    OK(atexit(send_the_rest));
    last_words = new_socket();
    OK(rconnect(last_words, meeting_point(), host_length()));
    CHECK(rread(last_words, bytes, 1) == 1);
    fill_pattern(bytes, sizeof bytes);
    CHECK(rsend(last_words, bytes, 1, 0) == 1);
    puts("connected");
    CHECK(getchar() == '\n');
    exit(0);
}

static void send_and_stay(void) {
    send_on_cue();
    pause();
}

static void connect_at_once_after_setuid(void) {
    const uid_t nobody = 65534;
    struct ends ends = new_ends();
    pass_byte(ends.client, ends.server);
    close_ends(ends);
    OK(setgid(nobody));
    OK(setuid(nobody));
    ends = new_ends();
    pass_byte(ends.client, ends.server);
    pass_byte(ends.server, ends.client);
    close_ends(ends);
}

int main(int argc, char **argv) {
    const struct trial trials[] = {
        TRIAL(receive),
        TRIAL(receive_without_goodbye),
        TRIAL(send_and_exit),
        TRIAL(receive_until_hangup),
        TRIAL(shut_down_and_exit),
        TRIAL(send_from_an_exit_handler),
        TRIAL(send_and_stay),
        TRIAL(connect_at_once_after_setuid),
    };
    return run_trial(trials, COUNT(trials), argc, argv);
}
