//! Every command and event of the connection manager, on the real kernel.
//!
//! The tables name each test by its module and the start of its name, which works as the filter in
//! `cargo xtask test -p ucma --test conformance FILTER`. "Both" means RoCE and iWARP.
//!
//! # Commands
//!
//! | Command | Test | On |
//! |---|---|---|
//! | `CREATE_ID` | `options::port_spaces`, `options::the_infiniband_space`, `options::the_ipoib_space` | RoCE; the TCP space on both |
//! | `DESTROY_ID` | `drops::` | both |
//! | `BIND`, `LISTEN`, `QUERY_ROUTE` | `addressing::both_ends`, `addressing::ipv6`, `addressing::a_taken_port`, `addressing::a_wildcard` | both |
//! | `RESOLVE_ADDR`, `RESOLVE_ROUTE` | `channels::each_way`, `addressing::ipv6` | both |
//! | `QUERY`: address; path | `addressing::infiniband`; `options::a_path` | RoCE |
//! | `INIT_QP_ATTR` | `handshake::a_caller_can_move`, `handshake::each_side_modifies`, `differential::` | both |
//! | `CONNECT`, `ACCEPT` | `handshake::private_data`, `handshake::read_depths`, `data_path::each_end` | both |
//! | The same for datagrams; with ECE | `datagrams::a_lookup`; `handshake::vendor_options` | RoCE |
//! | `REJECT` | `handshake::a_rejection`; by a client, `handshake::an_abandoned` | both; RoCE |
//! | `DISCONNECT` | `handshake::either_end` | both |
//! | `NOTIFY` | `handshake::notify` | RoCE |
//! | `GET_EVENT` | `channels::each_way`; in batches or not, `channels::batches`, `channels::the_unbatched` | both; RoCE |
//! | `SET_OPTION`: reuse; IPv6-only | `options::reuse`; `addressing::a_wildcard` | both |
//! | `SET_OPTION`: type of service and ACK timeout; path | `options::timeouts`; `options::a_path` | RoCE |
//! | `JOIN_MCAST`, `LEAVE_MCAST` | `datagrams::members`, `datagrams::a_left_group` | RoCE |
//! | `MIGRATE_ID` | `drops::a_request_outlives`; with queued events, `channels::migration` | both; RoCE |
//! | `RESOLVE_IB_SERVICE`, `WRITE_CM_EVENT` | `backports::` on Linux 7.3, where RoCE refuses the first; `channels::the_newest` on older kernels | RoCE |
//!
//! `devices::` removes and adds devices under live connections, hides one, and gives two the same GUID.
//! `states::` makes each call in each state that it does not fit, on both. The library does not send
//! `BIND_IP`, `RESOLVE_IP` or `JOIN_IP_MCAST`, which are older forms of commands above, nor `GET_OPTION`,
//! which no kernel implements.
//!
//! # Events
//!
//! | Event | Test | On |
//! |---|---|---|
//! | `ADDR_RESOLVED`, `ROUTE_RESOLVED` | `channels::each_way` | both |
//! | `ADDR_ERROR` | `addressing::a_silent`, `addressing::an_interface_without` | RoCE |
//! | `CONNECT_REQUEST`, `CONNECT_RESPONSE`, `ESTABLISHED` | `handshake::private_data` | both |
//! | `CONNECT_ERROR` | `handshake::a_peer_that_is_not_iwarp` | iWARP |
//! | `UNREACHABLE` | `datagrams::a_lookup_is_refused` | RoCE |
//! | `REJECTED` | `handshake::a_rejection`, `handshake::nobody_listening` | both |
//! | `DISCONNECTED` | `handshake::either_end` | both |
//! | `TIMEWAIT_EXIT` | `handshake::timewait` | RoCE |
//! | `DEVICE_REMOVAL` | `devices::a_device_is_removed`; from under its users, `backports::` | both; RoCE |
//! | `ADDR_CHANGE` | `devices::a_bonds_failover` | RoCE |
//! | `MULTICAST_JOIN`; `MULTICAST_ERROR` | `datagrams::members`; `datagrams::a_join_without` | RoCE |
//! | `USER` | `backports::` | RoCE |
//! | `ROUTE_ERROR`, `ADDRINFO_RESOLVED`, `ADDRINFO_ERROR` | None: only InfiniBand raises them. | |
//!
//! # Errors
//!
//! | Situation | `ErrorKind` | The message gives | Test |
//! |---|---|---|---|
//! | Nobody listens | `ConnectionRefused` | the address | `handshake::nobody_listening` |
//! | The peer rejects | `Rejected` | its data, escaped | `handshake::a_rejection` |
//! | Too much private data | `TooLarge` | the size and the limit; the request can still be answered | `handshake::private_data` |
//! | The port is taken, wildcard or not | `AddrInUse` | the address | `addressing::a_taken_port` |
//! | 127.0.0.1, or an interface with no device | `NoDevice` | the interface, and addresses to use | `addressing::loopback`, `addressing::an_interface_without` |
//! | No device node, provider or libibverbs | `NotInstalled` | which, and the fix | `environment::what_is_missing` |
//! | The module is not loaded | `NotInstalled` | the `modprobe` command | `environment::the_module` |
//! | No permission; the locked-memory limit | `PermissionDenied`; `ResourceExhausted` | the fix | `environment::an_unprivileged` |
//! | Use after `fork` or `setuid` | `ProcessChanged` | to open a new channel | `environment::a_forked_child`, `environment::an_unprivileged` |
//! | The client left before the accept | `ConnectionAborted` | that the request is gone | `handshake::a_request_whose_client_left` |
//!
//! # Against librdmacm
//!
//! `differential::` runs each scenario three times: a C program on the system's librdmacm at both ends,
//! then this library as the client, then as the server. Each end records its events, its private data,
//! the last value that each queue pair attribute was given, and what RDMA reads and writes moved. The
//! records must be equal. The scenarios are default settings, tuned settings over IPv6, no read depth,
//! a rejection and a refusal. Sequence numbers, queue pair numbers and flow labels differ with every
//! connection and are not compared. `examples::` exchanges data with the stock `udaddy` and `mckey`, in both roles.
//!
//! `layouts::` checks the size and every field of each kernel struct, and the ABI's numbers, against the
//! system's headers. Where those are older than Linux 6.18, as on Debian 12, the structs of that release
//! get only their sizes checked; set `CPATH` to newer headers for the rest.
//!
//! # What no test runs
//!
//! | What | Why |
//! |---|---|
//! | A connection to an `AF_IB` address | On RoCE the kernel binds a wildcard, listens and resolves the address, which is tested. It then finds no route. |
//! | Traffic in the IPoIB port space | It needs an InfiniBand interface. The error on Ethernet is tested. |
//! | Data on UC and XRC queue pairs | `verbs` makes neither. Their handshakes are tested. |
//! | ECE on a device | No soft device has vendor options. A stand-in queue pair and the mlx5 imitation exchange them through the kernel. |
//! | Alternate paths | Only a subnet administrator gives them. |
//! | `UNREACHABLE` from a silent peer | On RoCE the kernel takes over a minute to give up. |
//! | IPv6 multicast | The kernel has none on RoCE v2. The error is tested. |

mod addressing;
mod backports;
mod channels;
mod data_path;
mod datagrams;
mod devices;
mod differential;
mod drops;
mod environment;
mod examples;
#[cfg(feature = "tokio")]
mod futures;
mod handshake;
mod layouts;
mod options;
mod packaging;
mod pair;
mod states;
mod support;
