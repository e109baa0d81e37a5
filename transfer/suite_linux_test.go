package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// randomRanges returns ranges within a span, which overlap in neither region.
func randomRanges(random *rand.Rand, span Range) (ranges []Range) {
	count := 1 + random.Int64N(1<<random.IntN(9))
	cell := span.Length / count
	for from, to := range random.Perm(int(count)) {
		n := random.Int64N(cell>>random.IntN(3) + 1)
		ranges = append(ranges, Range{span.Local + int64(from)*cell + random.Int64N(cell-n+1), span.Remote + int64(to)*cell + random.Int64N(cell-n+1), n})
	}
	return ranges
}

// A mirror does with plain copies what its peer does with batches.
type mirror struct {
	peer                  *Peer
	local                 *Region
	remote                Handle
	wantLocal, wantRemote []byte
	random                *rand.Rand
}

func newMirror(t *testing.T, p *Peer, remote Handle, remoteSeed int) *mirror {
	size := int(remote.Size())
	return &mirror{
		p, alloc(t, p, remoteSeed+100, size, 0), remote,
		st.Bytes(remoteSeed+100, size), st.Bytes(remoteSeed, size), rand.New(rand.NewPCG(uint64(remoteSeed), 0)),
	}
}

// round runs up to four batches at once, each on parts of its own, and compares the local region.
func (m *mirror) round(ctx context.Context, meanwhile func()) error {
	batches := make([]Batch, 1+m.random.IntN(4))
	part := m.remote.Size() / int64(len(batches))
	for i, other := range m.random.Perm(len(batches)) {
		b := &batches[i]
		b.Local, b.Remote, b.Ranges = m.local, m.remote, randomRanges(m.random, Range{int64(i) * part, int64(other) * part, part})
		start, call, write := m.peer.StartRead, m.peer.Read, m.random.IntN(2) == 0
		if write {
			start, call = m.peer.StartWrite, m.peer.Write
		}
		for _, r := range b.Ranges {
			if local, remote := m.wantLocal[r.Local:][:r.Length], m.wantRemote[r.Remote:][:r.Length]; write {
				copy(remote, local)
			} else {
				copy(local, remote)
			}
		}
		if i == 2 {
			if err := call(ctx, b.Local, b.Remote, b.Ranges...); err != nil {
				return err
			}
		} else if err := start(ctx, b); err != nil {
			return err
		}
	}
	meanwhile()
	for i := range batches {
		if i != 2 {
			if err := batches[i].Wait(ctx); err != nil {
				return err
			}
		}
	}
	if !bytes.Equal(m.local.Bytes(), m.wantLocal) {
		return errors.New("the local region differs from a plain copy")
	}
	return nil
}

func (m *mirror) rounds(ctx context.Context, n int) (err error) {
	for i := 0; i < n && err == nil; i++ {
		err = m.round(ctx, func() {})
	}
	return err
}

var regionSize = st.Scale(3<<20, 600<<10, 12<<20) + 1

// testRandomBatches has each end access the other's region at the same time.
func testRandomBatches(t *testing.T, s setting) {
	a, b := s.pair(t)
	ofA, ofB := alloc(t, a, 1, regionSize, readWrite), alloc(t, b, 2, regionSize, readWrite)
	byA, byB := newMirror(t, a, ofB.Handle(), 2), newMirror(t, b, ofA.Handle(), 1)
	rounds := st.Scale(20, 6, 300)
	other := st.Go(func() error { return byB.rounds(t.Context(), rounds) })
	st.Must(t, cmp.Or(byA.rounds(t.Context(), rounds), other.Wait(t)))
	same(t, "a's region", ofA.Bytes(), byB.wantRemote)
	same(t, "b's region", ofB.Bytes(), byA.wantRemote)
	s.checkPath(t, a)
	s.checkPath(t, b)
	if want := s.Name; !s.tls && want != st.Net {
		st.Equal(t, "the link", a.Link().String(), want)
	}
}

// forge returns a well-formed handle that claims another size and access.
func forge(h Handle, size int64, access Access) Handle {
	forged := handle(h)
	forged[1] = byte(access)
	wire.PutUint64(forged[4:], uint64(size))
	forged.seal()
	return forged[:]
}

func testErrors(t *testing.T, s setting) {
	a, b := s.pair(t)
	const size = 1000
	local, closed := alloc(t, a, 1, size, 0), alloc(t, a, 1, size, 0)
	both, readable, writable := alloc(t, b, 2, size/2, readWrite), alloc(t, b, 3, size, RemoteRead), alloc(t, b, 4, size, RemoteWrite)
	gone := alloc(t, b, 5, size, readWrite)
	ctx, one := t.Context(), Range{Length: 1}
	st.Must(t, cmp.Or(a.Read(ctx, local, readable.Handle()), closed.Close(), gone.Close()))
	flipped := both.Handle()
	flipped[20] ^= 1
	ended, cancel := context.WithCancel(ctx)
	cancel()
	for name, c := range map[string]struct {
		err  error
		want []error
	}{
		"past the remote end":  {a.Write(ctx, local, both.Handle(), one, Range{0, size / 2, 1}), []error{ErrOutOfRange}},
		"past the local end":   {a.Read(ctx, local, readable.Handle(), one, Range{1, 0, size}), []error{ErrOutOfRange}},
		"negative":             {a.Read(ctx, local, both.Handle(), Range{0, -1, 1}), []error{ErrOutOfRange}},
		"overflowing":          {a.Read(ctx, local, both.Handle(), Range{1, 1, math.MaxInt64}), []error{ErrOutOfRange}},
		"not writable":         {a.Write(ctx, local, readable.Handle(), one), []error{ErrAccess}},
		"not readable":         {a.Read(ctx, local, writable.Handle(), one), []error{ErrAccess}},
		"stale":                {a.Read(ctx, local, gone.Handle(), one), []error{ErrStaleHandle}},
		"stale with no ranges": {a.Write(ctx, local, gone.Handle()), []error{ErrStaleHandle}},
		"this engine's":        {a.Read(ctx, local, alloc(t, a, 1, 1, RemoteRead).Handle(), one), []error{ErrStaleHandle}},
		"flipped bit":          {a.Read(ctx, local, flipped, one), []error{ErrDamagedHandle}},
		"cut short":            {a.Read(ctx, local, both.Handle()[1:], one), []error{ErrDamagedHandle}},
		"no handle":            {a.Read(ctx, local, nil, one), []error{ErrDamagedHandle}},
		"forged size":          {a.Read(ctx, local, forge(both.Handle(), size, readWrite), whole(local)), []error{ErrDamagedHandle, ErrOutOfRange}},
		"forged access":        {a.Write(ctx, local, forge(readable.Handle(), size, readWrite), one), []error{ErrDamagedHandle, ErrAccess}},
		"closed local region":  {a.Read(ctx, closed, both.Handle(), one), []error{ErrRegionClosed}},
		"no local region":      {a.Read(ctx, nil, both.Handle(), one), []error{syscall.EINVAL}},
		"foreign local region": {a.Read(ctx, both, both.Handle(), one), []error{syscall.EINVAL}},
		"too many ranges":      {a.Read(ctx, local, both.Handle(), make([]Range, MaxRanges+1)...), []error{syscall.EINVAL}},
		"long notice":          {a.Notify(ctx, make([]byte, MaxNotice+1)), []error{syscall.EINVAL}},
		"ended context":        {a.Read(ended, local, both.Handle(), one), []error{context.Canceled}},
		"not started":          {new(Batch).Wait(ctx), []error{syscall.EINVAL}},
	} {
		if !slices.ContainsFunc(c.want, func(want error) bool { return errors.Is(c.err, want) }) {
			t.Errorf("%s: got %v, want %v", name, c.err, c.want)
		}
	}
	same(t, "the local region", local.Bytes(), st.Bytes(1, size))
	same(t, "the remote region", both.Bytes(), st.Bytes(2, size/2))
	same(t, "the read-only region", readable.Bytes(), st.Bytes(3, size))

	failed := Batch{Local: local, Remote: readable.Handle(), Ranges: []Range{one}}
	st.WantAny(t, a.StartWrite(ctx, &failed), ErrAccess)
	st.WantAny(t, failed.Wait(ctx), ErrAccess)
	st.Must(t, a.Write(ctx, local, writable.Handle(), whole(local), Range{size, size, 0}))
	same(t, "the write-only region", writable.Bytes(), local.Bytes())
	st.Equal(t, "failovers", a.Stats().Failovers, 0)
}

func testNotices(t *testing.T, s setting) {
	a, b := s.pair(t)
	ctx := t.Context()
	local, remote, gone := alloc(t, a, 1, regionSize, 0), alloc(t, b, 2, regionSize, readWrite), alloc(t, b, 2, 1, readWrite)
	batch := Batch{Local: local, Remote: gone.Handle(), Ranges: []Range{{Length: 1}}, Notice: []byte("never")}
	st.Must(t, gone.Close())
	st.WantAny(t, cmp.Or(a.StartWrite(ctx, &batch), batch.Wait(ctx)), ErrStaleHandle)
	for seed := range st.Scale(5, 2, 50) {
		want := st.Bytes(seed+10, regionSize)
		copy(local.Bytes(), want)
		batch.Remote, batch.Ranges, batch.Notice = remote.Handle(), []Range{whole(local)}, fmt.Append(nil, seed)
		st.Must(t, a.StartWrite(ctx, &batch))
		batch.Notice[0] = 'x'
		notice, err := b.Receive(ctx) // with nobody waiting for the batch
		st.Must(t, err)
		same(t, "the region at its notice", remote.Bytes(), want)
		st.Equal(t, "the notice", string(notice), fmt.Sprint(seed))
		st.Eventually(t, "the batch to be done", batch.Done)
		st.Must(t, batch.Wait(ctx))
	}

	// The receiver of a last notice may close at once.
	notifying := st.Go(func() error { return cmp.Or(a.Notify(ctx, nil), a.Notify(ctx, st.Bytes(1, MaxNotice))) })
	for _, want := range [][]byte{{}, st.Bytes(1, MaxNotice)} {
		notice, err := b.Receive(ctx)
		st.Must(t, err)
		same(t, "the notice", notice, want)
	}
	st.Must(t, cmp.Or(b.Close(), notifying.Wait(t)))
	_, err := a.Receive(ctx)
	st.WantEOF(t, err)
}

// repeated returns a batch that goes over a region many times.
func repeated(r *Region, times int) []Range { return slices.Repeat([]Range{whole(r)}, times) }

func testCancellation(t *testing.T, s setting) {
	a, b := s.pair(t)
	local, other, remote := alloc(t, a, 1, regionSize, 0), alloc(t, a, 2, regionSize, 0), alloc(t, b, 3, regionSize, readWrite)
	want := st.Bytes(2, regionSize)
	for i := range st.Scale(6, 2, 100) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(1+i%6)*time.Millisecond)
		call := a.Read
		if i%2 == 1 {
			call = a.Write
		}
		st.WantAny(t, call(ctx, local, remote.Handle(), repeated(local, MaxRanges)...), context.DeadlineExceeded)
		cancel()
		// Nothing of that batch may now land here, leave from here, or overtake the next.
		mark := bytes.Repeat([]byte{byte(i)}, regionSize)
		copy(local.Bytes(), mark)
		st.Must(t, a.Write(t.Context(), other, remote.Handle(), whole(other)))
		st.Must(t, a.Notify(t.Context(), nil))
		same(t, "the remote region", remote.Bytes(), want)
		same(t, "the local region", local.Bytes(), mark)
	}
}

func testRevocation(t *testing.T, s setting) {
	a, b := s.pair(t)
	bystander := newMirror(t, a, alloc(t, b, 5, 100_000, readWrite).Handle(), 5)
	local := alloc(t, a, 1, regionSize, 0)
	for _, call := range []func(context.Context, *Region, Handle, ...Range) error{a.Read, a.Write} {
		s.awaitPath(t, a)
		remote := alloc(t, b, 2, regionSize, readWrite)
		h := remote.Handle()
		st.Must(t, call(t.Context(), local, h, whole(local)))
		running := st.Go(func() error { return call(t.Context(), local, h, repeated(local, MaxRanges)...) })
		running.Blocks(t)
		st.Must(t, bystander.round(t.Context(), func() { st.Must(t, remote.Close()) }))
		st.WantAny(t, call(t.Context(), local, h, whole(local)), ErrStaleHandle)
		st.WantAny(t, running.Wait(t), ErrStaleHandle)
		st.WantAny(t, remote.Close(), ErrRegionClosed)
		st.Equal(t, "bytes after Close", remote.Bytes() == nil, true)
	}
	st.Must(t, bystander.rounds(t.Context(), 3))
	st.Eventually(t, "the grants to be dropped", func() bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		return len(a.remotes) <= 1
	})
}

func mapAnonymous(t *testing.T, size int) []byte {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	st.Must(t, err)
	return b
}

// testLocalRegionClose unmaps the memory as soon as its region is closed, so a late access would crash.
func testLocalRegionClose(t *testing.T, s setting) {
	a, b := s.pair(t)
	remote := alloc(t, b, 2, regionSize, readWrite)
	for _, call := range []func(context.Context, *Region, Handle, ...Range) error{a.Read, a.Write} {
		memory := mapAnonymous(t, regionSize)
		local, err := a.engine.Register(memory, 0)
		st.Must(t, err)
		running := st.Go(func() error { return call(t.Context(), local, remote.Handle(), repeated(local, MaxRanges)...) })
		running.Blocks(t)
		st.Must(t, cmp.Or(local.Close(), unix.Munmap(memory)))
		st.WantAny(t, running.Wait(t), ErrRegionClosed)
	}
	works(t, a, b)
}

func testCallersMemory(t *testing.T, s setting) {
	a, b := s.pair(t)
	ctx, want := t.Context(), st.Bytes(1, 100_001)
	path := filepath.Join(t.TempDir(), "blob")
	st.Must(t, os.WriteFile(path, want, 0o600))
	file, err := os.Open(path)
	st.Must(t, err)
	defer file.Close()
	mapped, err := unix.Mmap(int(file.Fd()), 0, len(want), unix.PROT_READ, unix.MAP_SHARED)
	st.Must(t, err)
	defer unix.Munmap(mapped) //nolint:errcheck // it was mapped just above
	_, err = b.engine.Register(mapped, readWrite)
	st.WantAny(t, err, ErrAccess)
	ofFile, err := b.engine.Register(mapped, RemoteRead)
	st.Must(t, err)
	defer ofFile.Close()

	heap := make([]byte, len(want)+2)
	ofHeap, err := a.engine.Register(heap[1:len(heap)-1], readWrite)
	st.Must(t, err)
	st.Must(t, a.Read(ctx, ofHeap, ofFile.Handle(), whole(ofHeap)))
	same(t, "the file as read", heap, slices.Concat([]byte{0}, want, []byte{0}))
	clear(ofHeap.Bytes())
	st.Must(t, cmp.Or(b.Write(ctx, ofFile, ofHeap.Handle(), whole(ofHeap)), b.Notify(ctx, nil)))
	_, err = a.Receive(ctx)
	st.Must(t, err)
	same(t, "the file as written", ofHeap.Bytes(), want)
	st.WantAny(t, b.Read(ctx, ofFile, ofHeap.Handle(), whole(ofHeap)), ErrAccess)
	switch {
	case labtest.Kernel() == "6.1": // it cannot pin a read-only shared mapping
		st.Equal(t, "the bytes read through the stream", a.Stats().Streamed, 100_001)
	case !s.maps():
		s.checkPath(t, a)
		s.checkPath(t, b)
	}
}

func testClose(t *testing.T, s setting) {
	a, b := s.pair(t)
	local, remote := alloc(t, a, 1, regionSize, 0), alloc(t, b, 2, regionSize, RemoteRead)
	reading := st.Go(func() error { return a.Read(t.Context(), local, remote.Handle(), repeated(local, MaxRanges)...) })
	receiving := st.Go(func() error {
		_, err := a.Receive(t.Context())
		return err
	})
	reading.Blocks(t)
	st.Must(t, a.Close())
	for _, err := range []error{reading.Wait(t), receiving.Wait(t), a.Read(t.Context(), local, remote.Handle()), a.Notify(t.Context(), nil), a.Close()} {
		st.WantAny(t, err, net.ErrClosed)
	}
	<-b.Done()
	st.WantAny(t, b.Notify(t.Context(), nil), syscall.ECONNRESET, syscall.EPIPE)

	st.Must(t, b.engine.Close())
	st.Equal(t, "the region is closed with its engine", remote.Bytes() == nil, true)
	_, err := b.engine.Alloc(1, 0)
	st.WantAny(t, err, net.ErrClosed)
}

func testKilledPeer(t *testing.T, s setting) {
	server, address := s.startServer(t)
	p := s.dial(t, address)
	m := newMirror(t, p, ask(t, p, "alloc 7 %d %d", regionSize, readWrite), 7)
	st.Must(t, m.rounds(t.Context(), 3))
	s.checkPath(t, p)
	running := st.Go(func() error { return m.rounds(t.Context(), math.MaxInt) })
	other := alloc(t, p, 1, regionSize, 0)
	long := st.Go(func() error { return p.Read(t.Context(), other, m.remote, repeated(other, MaxRanges)...) })
	long.Blocks(t)
	server.Kill()
	st.WantAny(t, running.Wait(t), syscall.ECONNRESET, syscall.EPIPE)
	st.WantAny(t, long.Wait(t), syscall.ECONNRESET, syscall.EPIPE)
	<-p.Done()
}

// testStoppedPeer shows that the fast paths need none of the owner's CPU, and that the stream holds no memory hostage.
func testStoppedPeer(t *testing.T, s setting) {
	server, address := s.startServer(t)
	p := s.dial(t, address)
	m := newMirror(t, p, ask(t, p, "alloc 7 %d %d", regionSize, readWrite), 7)
	st.Must(t, m.rounds(t.Context(), 1))
	server.Signal(syscall.SIGSTOP)
	if s.maps() || s.cards > 0 {
		st.Must(t, m.rounds(t.Context(), 3))
		server.Signal(syscall.SIGCONT)
		return
	}
	memory := mapAnonymous(t, regionSize)
	local, err := p.engine.Register(memory, 0)
	st.Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	st.WantAny(t, p.Write(ctx, local, m.remote, repeated(local, 1000)...), context.DeadlineExceeded)
	st.Must(t, cmp.Or(local.Close(), unix.Munmap(memory)))
	server.Signal(syscall.SIGCONT)
	st.Must(t, p.Read(t.Context(), m.local, m.remote, Range{Length: 1}))
}

// testThroughRelay joins two connections that each have the fast link.
func testThroughRelay(t *testing.T, s setting) {
	x, left := s.Pair(t)
	right, y := s.Pair(t)
	go io.Copy(left, right) //nolint:errcheck // it ends with the test
	go io.Copy(right, left) //nolint:errcheck // likewise
	a, b := openBoth(t, s.engine(t), s.engine(t), x, y)
	setting{}.awaitPath(t, a)
	works(t, a, b)
	setting{}.checkPath(t, a)
	if s.HasRings() {
		st.WantText(t, a.Fallback(), "relay")
	}
}
