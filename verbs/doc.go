//go:build linux

// Package verbs drives RDMA devices from pure Go: memory regions, completion
// queues and queue pairs, over the kernel's uverbs interface. Package cm
// connects queue pairs by IP address. Both are for programs that implement a
// protocol of their own; for a net.Conn, use package transport.
//
// # Objects
//
// A [Context] is an open device. It makes protection domains ([PD]), completion
// queues ([CQ]) and completion channels; a PD makes memory regions ([MR]), queue
// pairs ([QP]), shared receive queues ([SRQ]) and address handles ([AH]).
//
// Close each object, children first. Closing one that others still depend on
// gives [ErrInUse] and leaves it open, and using a closed one gives [ErrClosed].
// The garbage collector does not close objects.
//
// # Memory
//
// The bytes that a request names belong to the device until it completes, and
// the race detector does not see the device's accesses. Requests and inline data
// are copied by the post, and may be reused as soon as it returns.
//
// # Concurrency
//
// Every method may be called from any goroutine at any time. A post or poll
// takes its queue's lock and allocates nothing; [QPConfig.Serial] and
// [CQConfig.Serial] drop that lock for callers with one of their own. Calls that
// wait do so in Go's netpoller, without holding a thread.
//
// # Providers
//
// A provider drives one family of devices. Those for ConnectX-4 and later,
// Soft-RoCE and Soft-iWARP are built in. For any other card,
// import github.com/ringlane/ringlane/verbs/libibverbs. The environment variable
// RINGLANE_PROVIDER, if set, names the provider to use for every device.
package verbs
