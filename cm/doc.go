//go:build linux

// Package cm is the RDMA connection manager: it connects the queue pairs of
// package verbs by IP address, resolves datagram services and joins multicast
// groups, over the kernel's rdma_cm interface.
//
// A [Channel] holds any number of ids, and an [ID] is like a socket.
//
//	client: NewID, Resolve, Device, AttachQP, Connect
//	server: NewID, Bind, Listen, then for each NextRequest: Device, AttachQP, Accept
//
// # Events
//
// A call that waits takes a context, and returns the event that answers it. Its
// Start form returns at once instead. Every other [Event] goes to the id's
// [Handler], or is kept for [ID.NextEvent] if there is none. A channel runs one
// handler at a time, so a server needs no goroutine for each connection.
// No event of an id is delivered after its Close has returned.
//
// # Memory
//
// Private data is copied in both directions. Queue pairs belong to the caller.
// Close every id, those of requests included, or close the channel: the
// garbage collector does not close them.
//
// # Concurrency
//
// Every method may be called from any goroutine, and a process may change its
// credentials with syscall.Setuid at any time.
package cm
