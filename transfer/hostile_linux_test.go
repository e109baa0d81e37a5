package transfer

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// rawPeer returns a peer of a new engine, and the other end of its connection after the hellos.
func rawPeer(t *testing.T) (*Peer, net.Conn) {
	s := setting{Link: st.Loopback(st.Net)}
	x, y := s.Pair(t)
	greeting := st.Go(func() error { return greet(y) })
	p, err := s.engine(t).Open(t.Context(), x)
	st.Must(t, cmp.Or(err, greeting.Wait(t)))
	return p, y
}

func encode(h header, body ...byte) []byte {
	if h.kind != kindRead && h.length == 0 {
		h.length = uint32(len(body))
	}
	return append(h.append(nil), body...)
}

func TestHostileRequests(t *testing.T) {
	st.CheckLeaks(t)
	p, raw := rawPeer(t)
	memory := st.Bytes(1, 300)
	register := func(at int, a Access) token {
		r, err := p.engine.Register(memory[at:at+100], a)
		st.Must(t, err)
		return r.handle.token()
	}
	readable, writable, private := register(0, RemoteRead), register(100, RemoteWrite), register(200, 0)
	for name, c := range map[string]struct {
		frame []byte
		want  uint8
	}{
		"read past the end":   {encode(header{kind: kindRead, token: readable, number: 99, length: 2}), statusRange},
		"read before":         {encode(header{kind: kindRead, token: readable, number: 1<<64 - 1, length: 2}), statusRange},
		"write past the end":  {encode(header{kind: kindWrite, token: writable, number: 100}, 1), statusRange},
		"write before":        {encode(header{kind: kindWrite, token: writable, number: 1<<64 - 1}, 1, 2), statusRange},
		"read without right":  {encode(header{kind: kindRead, token: writable, length: 1}), statusAccess},
		"write without right": {encode(header{kind: kindWrite, token: readable}, 1), statusAccess},
		"no rights":           {encode(header{kind: kindRead, token: private, length: 1}), statusAccess},
		"guessed token":       {encode(header{kind: kindRead, length: 1}), statusStale},
		"attach with more":    {encode(header{kind: kindAttach, token: readable, code: byte(readWrite), number: 100}), statusDamaged},
	} {
		_, err := raw.Write(c.frame)
		st.Must(t, err)
		b := make([]byte, headerSize)
		_, err = io.ReadFull(raw, b)
		st.Must(t, err)
		st.Equal(t, name, parseHeader(b), header{kind: kindReply, code: c.want})
	}
	same(t, "the memory", memory, st.Bytes(1, 300))
}

func TestViolations(t *testing.T) {
	for want, frames := range map[string][]byte{
		"reply to no request":        encode(header{kind: kindReply}),
		"kind 100":                   encode(header{kind: 100}),
		"with 2000000 bytes":         encode(header{kind: kindWrite, length: 2_000_000}),
		"with 5000 bytes":            encode(header{kind: kindNotice, length: 5000}),
		"acknowledgements for 0":     encode(header{kind: kindNoticed, number: 1}),
		"ahead of their acknowledge": bytes.Repeat(encode(header{kind: kindNotice}), noticeBacklog+maxRequests+1),
	} {
		t.Run(want, func(t *testing.T) {
			st.CheckLeaks(t)
			p, raw := rawPeer(t)
			_, _ = raw.Write(frames) // the peer may hang up at any point
			<-p.Done()
			st.WantText(t, p.Notify(t.Context(), nil), want, "faulty or hostile")
		})
	}
	t.Run("longer reply", func(t *testing.T) {
		st.CheckLeaks(t)
		p, raw := rawPeer(t)
		local, h := alloc(t, p, 1, 100, 0), newHandle(100, RemoteRead)
		reading := st.Go(func() error { return p.Read(t.Context(), local, h[:], Range{Length: 10}) })
		_, err := io.ReadFull(raw, make([]byte, headerSize))
		st.Must(t, err)
		_, err = raw.Write(encode(header{kind: kindReply}, make([]byte, 11)...))
		st.Must(t, err)
		st.WantAny(t, reading.Wait(t), syscall.EPROTO)
		same(t, "the local region", local.Bytes(), st.Bytes(1, 100))
	})
}

// A peer stalls in the middle of a write and of a read. Neither keeps the region from closing.
func TestStalledPeerHoldsNoRegion(t *testing.T) {
	st.CheckLeaks(t)
	p, raw := rawPeer(t)
	memory := mapAnonymous(t, maxPiece)
	r, err := p.engine.Register(memory, readWrite)
	st.Must(t, err)
	const reads = 64
	_, err = raw.Write(slices.Concat(
		bytes.Repeat(encode(header{kind: kindRead, token: r.handle.token(), length: maxPiece}), reads),
		encode(header{kind: kindWrite, token: r.handle.token(), length: maxPiece}, 0)))
	st.Must(t, err)
	st.Eventually(t, "the reader and the writer to hold the region", func() bool { return r.users.state.Load() == 2 })
	st.Must(t, cmp.Or(r.Close(), unix.Munmap(memory)))

	_, err = raw.Write(make([]byte, maxPiece-1))
	st.Must(t, err)
	var last header
	for range reads + 1 {
		b := make([]byte, headerSize)
		_, err = io.ReadFull(raw, b)
		last = parseHeader(b)
		_, copyErr := io.CopyN(io.Discard, raw, int64(last.length))
		st.Must(t, cmp.Or(err, copyErr))
	}
	st.Equal(t, "the reply to the write", last, header{kind: kindReply, code: statusStale})
}

func TestWhatAPeerCanMap(t *testing.T) {
	st.CheckLeaks(t)
	a, b := setting{Link: shm}.pair(t)
	ctx := t.Context()
	view, err := a.View(ctx, alloc(t, b, 1, 8192, RemoteRead).Handle())
	st.Must(t, err)
	defer view.Close()
	st.WantAny(t, unix.Mprotect(view.Bytes(), unix.PROT_READ|unix.PROT_WRITE), syscall.EACCES)

	for _, access := range []Access{RemoteWrite, readWrite | CopyOnly} {
		r := alloc(t, b, 1, 8192, access)
		granted, err := a.attach(ctx, r.handle) // which asks for the file whatever the access
		st.Must(t, err)
		st.Equal(t, "it is mapped", granted.file != nil, false)
		_, err = a.View(ctx, r.Handle())
		st.WantAny(t, err, errors.ErrUnsupported, ErrAccess)
	}
}

// testStolenKeys gives a peer the true keys of memory that it has no right to.
func testStolenKeys(t *testing.T, s setting) {
	st.CheckLeaks(t)
	owner := s.engine(t)
	thief, served := s.join(t, s.engine(t), owner)
	friend, _ := s.join(t, s.engine(t), owner)
	ctx, memory := t.Context(), st.Bytes(1, 300)
	given, err := owner.Register(memory[100:200], RemoteRead)
	st.Must(t, err)
	secret, err := owner.Register(memory[200:], readWrite)
	st.Must(t, err)
	keyOf := func(p *Peer, r *Region) side.Key {
		granted, err := p.attach(ctx, r.handle)
		st.Must(t, err)
		return granted.keys[0].key
	}
	for name, c := range map[string]struct {
		key   func() side.Key
		write bool
	}{
		"another peer's region": {key: func() side.Key { return keyOf(friend, secret) }},
		"past the end":          {key: func() side.Key { return keyOf(thief, given).Add(1) }},
		"before the start":      {key: func() side.Key { return keyOf(thief, given).Add(-1) }},
		"without the right":     {key: func() side.Key { return keyOf(thief, given) }, write: true},
	} {
		s.awaitPath(t, thief)
		local, key, invented := alloc(t, thief, 2, 100, 0), c.key(), newHandle(100, readWrite)
		thief.mu.Lock()
		thief.remotes[invented.token()] = &remote{handle: invented, epoch: thief.channels.epoch, keys: []railKey{{thief.channels.rails[0].ID, key}}}
		thief.mu.Unlock()
		call, failovers := thief.Read, thief.Stats().Failovers
		if c.write {
			call = thief.Write
		}
		st.WantAny(t, call(ctx, local, invented[:], whole(local)), ErrStaleHandle) // from the stream, after the card refused
		st.Equal(t, name+": failovers", thief.Stats().Failovers, failovers+1)
		same(t, name+": the thief's memory", local.Bytes(), st.Bytes(2, 100))
		same(t, name+": the owner's memory", memory, st.Bytes(1, 300))
	}
	works(t, thief, served)
}

func TestStolenKeys(t *testing.T) {
	_, s := startModel(t, 1)
	testStolenKeys(t, s)
}

func TestLabStolenKeys(t *testing.T) {
	labtest.Need(t)
	testStolenKeys(t, setting{Link: st.Lab(), cards: 1})
}

// A script is a connection that plays back what a peer sent, once the first request has been written.
type script struct {
	net.Conn
	hello, frames *bytes.Reader
	requested     chan struct{}
}

func (s script) Read(p []byte) (int, error) {
	if s.hello.Len() > 0 {
		return s.hello.Read(p)
	}
	<-s.requested
	return s.frames.Read(p)
}

func (s script) Write(p []byte) (int, error) {
	if len(p) > 0 && kind(p[0]) == kindRead {
		close(s.requested)
	}
	return len(p), nil
}

func FuzzFrames(f *testing.F) {
	known := token{1}
	f.Add(slices.Concat(encode(header{kind: kindReply}, make([]byte, 10)...), encode(header{kind: kindNotice}, 1)))
	f.Add(slices.Concat(encode(header{kind: kindWrite, token: known, number: 5}, 1, 2, 3), encode(header{kind: kindRead, token: known, length: 10})))
	f.Add(slices.Concat(encode(header{kind: kindAttach, token: known, code: 3, number: 10}), encode(header{kind: kindAsk}), encode(header{kind: kindFence})))
	f.Add(slices.Concat(encode(header{kind: kindRevoke}), encode(header{kind: kindOptional}, 1), encode(header{kind: kindReply, code: statusDeclined}, 'x')))
	hello := append([]byte(magic), version, 0, helloSize, 0, 1, 2, 3, 4, 5, 6, 7, 8)
	f.Fuzz(func(t *testing.T, frames []byte) {
		e, err := NewEngine(nil)
		st.Must(t, err)
		defer e.Close()
		memory := make([]byte, 50) // only bytes 10 to 19 and 30 to 39 may change
		exposed, err := e.Register(memory[10:20], readWrite)
		st.Must(t, err)
		e.regions[known] = exposed
		local, err := e.Register(memory[20:], 0)
		st.Must(t, err)
		unused, _ := net.Pipe()
		p, err := e.Open(context.Background(), script{unused, bytes.NewReader(hello), bytes.NewReader(frames), make(chan struct{})})
		st.Must(t, err)
		h := newHandle(10, RemoteRead)
		_ = p.Read(context.Background(), local, h[:], Range{10, 0, 10}) // any outcome will do, but there must be one
		<-p.finished
		same(t, "the other memory", slices.Concat(memory[:10], memory[20:30], memory[40:]), make([]byte, 30))
	})
}

func FuzzParsers(f *testing.F) {
	h := newHandle(1000, readWrite)
	f.Add(h[:])
	f.Add((&grant{file: true, keys: make([]railKey, 2), reason: []byte("why")}).encode())
	f.Add(append([]byte(magic), version, 0, helloSize, 0, 1, 2, 3, 4, 5, 6, 7, 8))
	f.Fuzz(func(t *testing.T, b []byte) {
		if size := Handle(b).Size(); size < 0 || size > MaxRegionSize || size > 0 && len(b) != HandleSize {
			t.Errorf("a handle of %d bytes has the size %d", len(b), size)
		}
		if g, err := parseGrant(b); err == nil {
			same(t, "the grant", g.encode()[1:], b[1:])
		}
		if readHello(bytes.NewReader(b), 0) == nil && (len(b) < helloSize || string(b[:4]) != magic) {
			t.Errorf("%q passed for a hello", b)
		}
	})
}
