// Package mmap maps memory that lives outside the Go heap: anonymous pages,
// huge pages, sealed memory files shared with another process, mirrored
// regions for rings, and a device's queues and doorbells.
//
// The garbage collector neither sees nor frees a [Mapping]. Its bytes stay
// valid until Close, and touching them afterwards crashes the process, so the
// owner must close a mapping only after its last user is done. The race
// detector ignores mapped addresses.
//
// The package works on Linux only.
package mmap
