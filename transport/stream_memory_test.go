//go:build linux

package transport_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// A program that closes with a small or failed Peek behind it leaves nothing, as the check for leaks sees.
func TestStreamCloseAfterPeek(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		for _, want := range []int{3, 4, 5000} {
			a, b := l.Pair(t)
			st.Works(t, a, b)
			sent := st.Bytes(1, max(want-1, 3))
			_, err := b.Write(sent)
			st.Must(t, errors.Join(err, b.Close()))
			peeked, _ := st.Ours(a).Peek(want)
			st.Must(t, a.Close())
			if !bytes.Equal(peeked, sent) {
				t.Errorf("after Close, the %d peeked bytes are not the %d that were sent", len(peeked), len(sent))
			}
		}
	})
}

// After Close, calls of other goroutines do not end a loan. It keeps its own pages and no others.
func TestStreamLoanOutlivesOtherCalls(t *testing.T) {
	st.CheckLeaks(t)
	a, b := shmLink.Pair(t)
	st.Works(t, a, b)
	st.Pass(t, b, a, 100)
	_, err := b.Write(st.Bytes(1, 5000))
	st.Must(t, err)
	peeked, peekErr := st.Ours(a).Peek(5000)
	reserved, reserveErr := st.Ours(a).Reserve(5000)
	st.Must(t, errors.Join(peekErr, reserveErr, a.Close(), b.Close()))
	_, err = a.Write([]byte{1})
	st.WantOpError(t, err, "write", net.ErrClosed)
	st.WantOpError(t, st.ReadError(a), "read", net.ErrClosed)

	st.Eventually(t, "the rings to go", func() bool { _, mapped := ringMemory(t); return mapped == 0 })
	if copy(reserved, peeked); !bytes.Equal(reserved, st.Bytes(1, 5000)) {
		t.Error("the loans have lost their bytes")
	}
	_, err = st.Ours(a).Discard(0)
	st.WantAny(t, errors.Join(err, st.Ours(a).Commit(0)), net.ErrClosed)
}

// ringMemory returns this process's share of the memory of its shm rings, and how many mappings they have.
func ringMemory(t *testing.T) (resident, mappings int) {
	t.Helper()
	smaps, err := os.ReadFile("/proc/self/smaps")
	st.Must(t, err)
	ours := false
	for line := range strings.Lines(string(smaps)) {
		switch fields := strings.Fields(line); {
		case !strings.HasSuffix(fields[0], ":"):
			if ours = strings.Contains(line, "memfd:ringlane"); ours {
				mappings++
			}
		case ours && fields[0] == "Pss:":
			kib, _ := strconv.Atoi(fields[1])
			resident += kib << 10
		}
	}
	return resident, mappings
}

// A ring's memory follows what is in it, and not what has been.
func TestStreamGivesMemoryBack(t *testing.T) {
	st.CheckLeaks(t)
	l := shmLink
	l.Options.FixedLink = true
	a, b := l.Pair(t)
	st.Pass(t, a, b, 3<<20)
	st.Pass(t, b, a, 3<<20)
	settles := func(what string, most int, use func()) {
		t.Helper()
		st.Eventually(t, what, func() bool {
			use()
			time.Sleep(20 * time.Millisecond)
			resident, _ := ringMemory(t)
			return resident <= most
		})
	}
	settles("a connection in light use to shrink", 32<<10, func() { st.Works(t, a, b) })

	// The reader stays 100 KB behind, so the ring is never empty and the stream walks through all of it.
	const backlog = 100_000
	part := make([]byte, 4000)
	_, err := a.Write(make([]byte, backlog))
	st.Must(t, err)
	step := func() {
		_, writeErr := a.Write(part)
		_, readErr := io.ReadFull(b, part)
		st.Must(t, errors.Join(writeErr, readErr))
	}
	for range 300 {
		step()
	}
	settles("a lagging stream to shrink", backlog+64<<10, step)
}

func TestStreamUsedOnceKeepsOnlyItsHeader(t *testing.T) {
	st.CheckLeaks(t)
	l := shmLink
	l.Options.FixedLink = true
	// A host that stops us in the middle of the exchange makes two uses of it, so each try has a new connection.
	st.Eventually(t, "the rings' pages to go", func() (gone bool) {
		a, b := l.Pair(t)
		st.Works(t, a, b)
		for i := 0; i < 100 && !gone; i++ {
			time.Sleep(20 * time.Millisecond)
			resident, mapped := ringMemory(t)
			gone = mapped > 0 && resident <= os.Getpagesize()
		}
		st.Works(t, a, b)
		st.Must(t, errors.Join(a.Close(), b.Close()))
		return gone
	})
}
