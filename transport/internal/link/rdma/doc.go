// Package rdma makes lanes between two hosts with RDMA devices. Each side writes
// its send ring into the other's receive ring; docs/protocol-rdma.md has the formats.
//
// A lane is made in these steps:
//
//  1. [Dial] sends a request to the listener's [Rendezvous] (dial.go, hello.go).
//  2. Both ends check their device (selftest.go), create a queue pair and pin
//     their rings (connect.go, setup.go).
//  3. The dialer sends a full-sized packet, and then its ring's key (connect.go).
//
// A write then passes these stages:
//
//  1. The stream publishes bytes in the send ring and calls Sent (driver.go).
//  2. Package flow decides what the peer has room for.
//  3. The driver posts a write with immediate data (queues.go), or on a device
//     without that, a write and then a small send (notes.go).
//  4. The peer polls its completion queue, or its device's goroutine does so
//     after an interrupt (device.go), and advances the receive ring.
//
// Each lane has its own protection domain, completion queue and receive queue. So
// a peer can write its own lane's receive ring and nothing else, and can starve
// no other lane.
package rdma
