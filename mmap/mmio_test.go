//go:build linux && (amd64 || arm64)

package mmap_test

import (
	"bytes"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/mmap"
)

func TestRingStoresOnlyItsTwoWords(t *testing.T) {
	records := [3]uint32{1, 2, 3}
	registers := [3]uint64{4, 5, 6}
	mmap.Ring(&records[1], 0xa1a2a3a4, &registers[1], 0xb1b2b3b4b5b6b7b8)
	if records != [3]uint32{1, 0xa1a2a3a4, 3} || registers != [3]uint64{4, 0xb1b2b3b4b5b6b7b8, 6} {
		t.Errorf("records %x, registers %x", records, registers)
	}
}

func countingBytes(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(i%251 + 1)
	}
	return b
}

func TestRingBurstJoinsHeadAndTail(t *testing.T) {
	source := countingBytes(512)
	for head := 0; head <= 256; head += mmap.BurstSize {
		for tail := 0; head+tail <= 256; tail += mmap.BurstSize {
			var record uint32
			register := make([]byte, 320)
			mmap.RingBurst(&record, 7, register, source[512-head:], source[:tail])
			want := slices.Concat(source[512-head:], source[:tail], make([]byte, 320-head-tail))
			if record != 7 || !bytes.Equal(register, want) {
				t.Errorf("head %d, tail %d: record %d, register %x", head, tail, record, register)
			}
		}
	}
}

// storePanics runs f, with faults turned into panics, and reports whether it panicked.
func storePanics(f func()) (panicked bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { panicked = recover() != nil }()
	f()
	return false
}

func TestRingBurstRefusesBadSizes(t *testing.T) {
	for _, sizes := range [][2]int{{63, 0}, {64, 8}, {32, 32}, {128, 64}} {
		var record uint32
		head, tail := make([]byte, sizes[0]), make([]byte, sizes[1])
		if !storePanics(func() { mmap.RingBurst(&record, 1, make([]byte, 128), head, tail) }) || record != 0 {
			t.Errorf("sizes %v were accepted", sizes)
		}
	}
}

// A read-only page stops a doorbell at a chosen store, which shows what came before it.
func TestDoorbellStoreOrder(t *testing.T) {
	page := os.Getpagesize()
	m, err := mmap.Anonymous(2 * page)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	mem := m.Bytes()
	if err := unix.Mprotect(mem[page:], unix.PROT_READ); err != nil {
		t.Fatal(err)
	}
	source := countingBytes(192)

	var record uint32
	if !storePanics(func() { mmap.Ring(&record, 1, (*uint64)(unsafe.Pointer(&mem[page])), 1) }) || record != 1 {
		t.Error("Ring did not store the record before the register")
	}
	if !storePanics(func() { mmap.RingBurst(&record, 2, mem[page:], source, nil) }) || record != 2 {
		t.Error("RingBurst did not store the record before the register")
	}
	if !storePanics(func() { mmap.RingBurst(&record, 3, mem[page-128:], source[:64], source[64:]) }) ||
		!bytes.Equal(mem[page-128:page], source[:128]) {
		t.Error("RingBurst did not store its blocks in ascending order")
	}
}

func TestPublishOrdersEarlierStores(t *testing.T) {
	m, err := mmap.Anonymous(os.Getpagesize())
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close()
	words := (*[64]uint32)(unsafe.Pointer(&m.Bytes()[0]))
	flag, data := &words[0], &words[32]
	const last = 200_000
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := uint32(1); i <= last; i++ {
			*data = i
			mmap.Publish(flag, i)
		}
	}()
	for seen := uint32(0); seen < last; runtime.Gosched() {
		seen = atomic.LoadUint32(flag)
		mmap.Acquire()
		if got := *data; got < seen {
			t.Errorf("saw flag %d with data %d", seen, got)
			break
		}
	}
	<-done
}
