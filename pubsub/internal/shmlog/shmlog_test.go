//go:build linux

package shmlog

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func socketPair(t testing.TB) (pair [2]Conn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		c, err := net.FileConn(file)
		check(t, err)
		file.Close()
		t.Cleanup(func() { c.Close() })
		pair[i] = NewConn(c.(*net.UnixConn))
	}
	return pair
}

func newPair(t testing.TB) (*Writer, *Reader) {
	w, err := Create(minCapacity)
	check(t, err)
	t.Cleanup(w.Close)
	conns := socketPair(t)
	slot, err := w.Offer(conns[0], Offer{})
	check(t, err)
	t.Cleanup(slot.Close)
	_, r, err := conns[1].ReceiveOffer()
	check(t, err)
	t.Cleanup(r.Close)
	return w, r
}

func write(t testing.TB, w *Writer, data []byte) {
	for size := RecordSize(1, len(data)); !w.Fits(size); {
		check(t, w.MakeRoom(size))
	}
	w.Commit(copy(w.Reserve("t", len(data)), data))
}

func all([]byte) bool { return true }

func TestReaderCannotChangeTheLog(t *testing.T) {
	w, r := newPair(t)
	reopened, err := unix.Open(fmt.Sprint("/proc/self/fd/", w.fd), unix.O_RDWR|unix.O_CLOEXEC, 0)
	check(t, err)
	defer unix.Close(reopened)
	for _, fd := range []int{w.fd, reopened} {
		_, mapErr := unix.Mmap(fd, 0, headerSize, unix.PROT_WRITE, unix.MAP_SHARED)
		_, writeErr := unix.Pwrite(fd, []byte{1}, 0)
		for way, err := range map[string]error{
			"mmap": mapErr, "write": writeErr, "truncate": unix.Ftruncate(fd, 0),
			"punch":    unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, headerSize),
			"mprotect": unix.Mprotect(r.mappings[0].Bytes(), unix.PROT_READ|unix.PROT_WRITE),
			"madvise":  unix.Madvise(r.mappings[0].Bytes(), unix.MADV_REMOVE),
		} {
			if err == nil {
				t.Errorf("%s is allowed", way)
			}
		}
	}
}

// Writes of every size and reads take turns at random. Each record is read intact or is
// counted as lost, and none is lost that the log still holds.
func TestEveryRecordIsAccountedFor(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		w, r := newPair(t)
		var sizes []int
		var buffer Buffer
		record := func(i uint64) []byte { return bytes.Repeat([]byte{byte(i)}, sizes[i]) }
		for next := uint64(0); len(sizes) < 1000 || next < uint64(len(sizes)); {
			for n := random.IntN(4) * random.IntN(8); n > 0 && len(sizes) < 1000; n-- {
				sizes = append(sizes, random.IntN(minCapacity-RecordSize(1, 0)+1)>>random.IntN(4+int(seed)))
				write(t, w, record(uint64(len(sizes)-1)))
			}
			lost, err := r.Fill(&buffer, all)
			if check(t, err); next+lost != max(next, w.Oldest().Sequence) {
				t.Fatalf("seed %d: lost %d from %d on, and the log starts at %d", seed, lost, next, w.Oldest().Sequence)
			}
			for next += lost; ; next++ {
				topic, data, sequence := r.Next()
				if topic == nil {
					break
				}
				if sequence != next || !bytes.Equal(data, record(next)) {
					t.Fatalf("seed %d: got record %d with %d bytes, want number %d", seed, sequence, len(data), next)
				}
			}
		}
	}
}

// The writer laps the reader between its two copies of a long record.
func TestOverwrittenCopyIsDiscarded(t *testing.T) {
	w, r := newPair(t)
	long := make([]byte, minCapacity/2)
	write(t, w, long)
	_, err := r.Fill(new(Buffer), func([]byte) bool {
		write(t, w, long)
		return true
	})
	if topic, _, _ := r.Next(); err != nil || topic != nil {
		t.Errorf("got a record, or the error %v", err)
	}
}

func FuzzReader(f *testing.F) {
	f.Add(uint64(32), uint64(0), uint64(0), append([]byte{8, 0, 0, 0, 1}, make([]byte, 27)...))
	f.Add(uint64(1<<20), uint64(1<<20-8), uint64(7), []byte{0xff, 0xff, 0xff, 0xff, 0xff})
	f.Add(uint64(1<<63), uint64(1<<63), uint64(1<<63), []byte{})
	f.Fuzz(func(t *testing.T, tail, oldest, expired uint64, contents []byte) {
		w, r := newPair(t)
		copy(w.ring, contents)
		copy(w.ring[oldest%minCapacity:], contents)
		w.header.tail.Store(tail)
		w.header.oldest.Store(oldest)
		w.header.expired.Store(expired)
		var buffer Buffer
		for next := uint64(0); r.Ready(); {
			before := r.At()
			lost, err := r.Fill(&buffer, all)
			if err != nil {
				return
			}
			for next += lost; ; next++ {
				if topic, _, sequence := r.Next(); topic == nil {
					break
				} else if sequence != next {
					t.Fatalf("got record %d, want %d", sequence, next)
				}
			}
			if r.At().Position <= before.Position {
				t.Fatalf("the reader is stuck at %+v", before)
			}
		}
	})
}

func FuzzHandshake(f *testing.F) {
	f.Add(encode(0, 1, 2, 3, 8, 1), uint8(3))
	f.Add(encode(3, 1), uint8(0))
	f.Add(encode(0, 1, 2, 3, 1<<63+1, 1), uint8(4))
	f.Fuzz(func(t *testing.T, b []byte, files uint8) {
		if len(b) == 0 || len(b) > 1000 {
			return
		}
		w, _ := newPair(t)
		fds := []int{w.fd, w.bellFile.Fd(), w.bellFile.Fd(), w.fd}[:files%5]
		offer, hello := socketPair(t), socketPair(t)
		_, _, err := offer[0].WriteMsgUnix(b, unix.UnixRights(fds...), nil)
		check(t, err)
		if o, r, err := offer[1].ReceiveOffer(); err == nil {
			if r.Close(); len(fds) < 3 || o.Start.Position%align != 0 || !bytes.HasPrefix(b, []byte(magic)) {
				t.Errorf("accepted %+v with %d files", o, len(fds))
			}
		}
		_, err = hello[0].Write(b)
		check(t, err)
		hello[0].Close()
		if h, err := hello[1].ReceiveHello(); err == nil && (len(b) < helloSize || b[4] != version) {
			t.Errorf("accepted %+v", h)
		}
	})
}

func TestServeMissesNoWakeUp(t *testing.T) {
	conns := socketPair(t)
	woken := make(chan struct{})
	go func() {
		defer close(woken)
		conns[1].Serve(func() { woken <- struct{}{} })
	}()
	for range 1001 { // more than the socket holds, and some are left unread
		conns[0].Wake()
		if _, open := <-woken; !open {
			t.Fatal("Serve ended early")
		}
	}
	check(t, conns[0].Close())
	if _, open := <-woken; open {
		t.Error("a wake-up came that was not sent")
	}
}
