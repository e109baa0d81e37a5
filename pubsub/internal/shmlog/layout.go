//go:build linux

// Package shmlog is the log in shared memory behind pubsub's "shm" network. One
// [Writer] appends records to a ring, and overwrites the oldest. Any number of
// [Reader]s, in other processes, follow it through a read-only mapping.
//
// Three memory files are involved. The log is sealed, so that only its writer can
// change it. Each reader has a slot, a page in which it tells the writer how far it
// has read. The bell is a page that all readers share: one that goes to sleep sets
// it, so that the writer need not look at every slot for every message.
//
// Neither side trusts the other. A reader copies records out of the log, checks
// that they were not overwritten meanwhile, and parses only its copy. The writer
// uses a slot only to decide whether to wait for that reader or to wake it.
//
// The layouts are specified in docs/pubsub-protocol.md.
package shmlog

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

const (
	headerSize = 4096 // in front of the ring
	pageSize   = 4096 // of a slot, and of the bell

	// A record is its data's length (4 bytes), its topic's length (1), 3 unused
	// bytes and its sequence number (8). The topic and the data follow, each padded to
	// 8 bytes. A record never wraps: a word with a topic length of 0 ends the lap.
	recordHeader = 16
	align        = 8

	maxData     = 32 << 20 // in one record
	minCapacity = 64 << 10
	maxCapacity = 1 << 31

	maxCounter = 1 << 62 // keeps sums of positions from overflowing
)

var le = binary.LittleEndian

// header starts the log, and only the writer stores to it. Positions count bytes
// from the start and never wrap. The records from oldest up to tail are intact.
type header struct {
	// tail is stored after the record that ends there.
	tail atomic.Uint64
	_    [120]byte
	// oldest is stored before anything behind it is overwritten. So if it has not
	// passed a record after a reader has copied that, the copy is whole.
	oldest atomic.Uint64
	// expired counts the records before oldest. It is stored after oldest, so a
	// reader that loads it first never gets too high a count.
	expired atomic.Uint64
	recent  atomic.Uint64 // where one of the newest records starts
	beat    atomic.Uint64 // the time of the writer's last heartbeat
	closed  atomic.Uint32 // not 0 once the last record has been written
	readers atomic.Uint32 // how many there are
	core    atomic.Uint32 // the writer's CPU, counting from 1
}

// slot is written by one reader.
type slot struct {
	sequence atomic.Uint64 // of the next record that it will return
	_        [120]byte
	position atomic.Uint64 // it needs nothing before this
	progress atomic.Uint64 // messages that it has returned from any log
	id       atomic.Uint64 // of the subscriber
	left     atomic.Uint32 // not 0 if it has closed in good order

	// Each side stores its word here, looks once more at what it waits for, and
	// sleeps. The other side clears the word, and sends a byte on the socket.
	asleep atomic.Uint32 // the reader waits for a record
	wakeAt atomic.Uint64 // if not 0, the writer waits for position to reach this
}

// bell is not 0 if some reader may be asleep. Any reader can clear it out of turn,
// which delays the others until the writer next checks all the slots.
type bell struct{ rung atomic.Uint32 }

// overlay views the start of a mapping, which is aligned and outside the Go heap.
func overlay[T header | slot | bell](b []byte) *T {
	var zero T
	return (*T)(unsafe.Pointer(unsafe.SliceData(b[:unsafe.Sizeof(zero)])))
}

func padded(n int) int { return (n + align - 1) &^ (align - 1) }

// RecordSize returns the bytes of the ring that a message takes.
func RecordSize(topic, data int) int { return recordHeader + padded(topic) + padded(data) }
