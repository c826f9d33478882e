//! Running many futures side by side in one task.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use crate::sync::Mutex;

/// Runs the futures, at most `limit` at once, and gives their outputs in order.
///
/// Only those that were woken are polled, so the cost of each does not grow with `limit`.
pub async fn all_bounded<F: Future>(futures: impl Iterator<Item = F>, limit: usize) -> Vec<F::Output> {
    let (mut waiting, inbox) = (futures.fuse(), Arc::new(Mutex::<Inbox>::default()));
    let mut running: Vec<Option<(Pin<Box<F>>, Waker)>> = Vec::new();
    let (mut outputs, mut unfinished, mut woken) = (Vec::new(), 0, Vec::new());
    std::future::poll_fn(|cx| {
        let task = Some(cx.waker().clone());
        let previous = {
            let mut inbox = inbox.lock();
            woken.append(&mut inbox.woken);
            std::mem::replace(&mut inbox.task, task)
        };
        drop(previous);
        // Reversed, so that popping takes the oldest first.
        woken.reverse();
        loop {
            if woken.is_empty()
                && unfinished < limit.max(1)
                && let Some(future) = waiting.next()
            {
                let bell = Bell { index: running.len(), inbox: Arc::clone(&inbox) };
                woken.push(bell.index);
                running.push(Some((Box::pin(future), Arc::new(bell).into())));
                outputs.push(None);
                unfinished += 1;
            }
            let Some(index) = woken.pop() else {
                return if unfinished == 0 { Poll::Ready(()) } else { Poll::Pending };
            };
            if let Some((future, waker)) = &mut running[index]
                && let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker))
            {
                (running[index], outputs[index]) = (None, Some(output));
                unfinished -= 1;
            }
        }
    })
    .await;
    outputs.into_iter().flatten().collect()
}

#[derive(Default)]
struct Inbox {
    woken: Vec<usize>,
    /// Taken by the first wake-up after a poll.
    task: Option<Waker>,
}

/// The waker of one future.
struct Bell {
    index: usize,
    inbox: Arc<Mutex<Inbox>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let mut inbox = self.inbox.lock();
        inbox.woken.push(self.index);
        let task = inbox.task.take();
        drop(inbox);
        task.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::net::runtime::block_on;

    #[test]
    fn it_keeps_the_limit_and_the_order_and_polls_only_the_woken() {
        let [active, most, polls] = &[0; 3].map(Cell::new);
        let job = |number: usize| async move {
            active.set(active.get() + 1);
            most.set(most.get().max(active.get()));
            let mut pauses = number % 5;
            std::future::poll_fn(|cx| {
                polls.set(polls.get() + 1);
                let Some(left) = pauses.checked_sub(1) else { return Poll::Ready(()) };
                pauses = left;
                cx.waker().wake_by_ref();
                Poll::Pending
            })
            .await;
            active.set(active.get() - 1);
            number
        };
        assert_eq!(block_on(all_bounded((0..100).map(job), 8)), Vec::from_iter(0..100));
        assert_eq!((most.get(), polls.get()), (8, 300));
    }
}
