//! The stages of an id's life.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    RequestSent,
    RequestReceived,
    ResponseSent,
    ResponseReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    TimeWait,
    Ended,
    /// The device is gone, and only DESTROY_ID works.
    Removed,
}
