package message

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

func testSizes(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	pass(t, a, b, large)
	st.Equal(t, "paths of the first message", a.Stats().Sent, Paths{Copied: 1})
	st.Equal(t, "it brought a pool", a.out.pooling.outlet != nil, false)
	warm(t, l, a, b, large)
	before := a.Stats().Sent
	for _, n := range []int{0, 1, 64, batchWindow, a.MaxInPlace(), large} {
		pass(t, a, b, n)
	}
	st.Equal(t, "paths", a.Stats().Sent.since(before), pathsOn(l, 1))
	st.Equal(t, "paths received", b.Stats().Received, a.Stats().Sent)
	pass(t, b, a, a.MaxInPlace()+1)
	for _, n := range []int{minRemote + 1, st.Scale(5<<20, 1<<20, 70<<20) + 1} { // the second outgrows the pool
		warm(t, l, b, a, n)
	}
	for _, n := range []int{0, 1} { // little of a large draft, in the pool and outside it
		for _, spare := range []int{large - n, 2 * large} {
			sending := st.Go(func() error { return build(a, st.Bytes(1, n), spare, Draft.Send) })
			st.Must(t, expect(b, st.Bytes(1, n)))
			st.Must(t, sending.Wait(t))
		}
	}
}

// testRandomTraffic mixes every way of sending and receiving, in both directions at once.
func testRandomTraffic(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{Checksum: true})
	warm(t, l, a, b, large)
	source := st.Bytes(1, 2*large)
	var calls []st.Call
	for seed, ends := range [][2]*Conn{{a, b}, {b, a}} {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		messages := make([][]byte, st.Scale(1500, 150, 30_000))
		for i := range messages {
			most := 200
			if dice := random.IntN(100); dice < 3 {
				most = large
			} else if dice < 15 {
				most = 40_000
			}
			messages[i] = source[random.IntN(large):][:random.IntN(most)]
		}
		calls = append(calls,
			st.Go(func() error { return sendAnyhow(ends[0], messages, random) }),
			st.Go(func() error { return receiveAnyhow(ends[1], messages) }))
	}
	for _, call := range calls {
		st.Must(t, call.Wait(t))
	}
}

func sendAnyhow(c *Conn, messages [][]byte, random *rand.Rand) (err error) {
	for len(messages) > 0 && err == nil {
		n := 1
		switch random.IntN(5) {
		case 0:
			err = c.Send(messages[0])
		case 1:
			n = min(random.IntN(20), len(messages))
			err = c.SendBatch(messages[:n])
		case 2:
			err = build(c, messages[0], random.IntN(100), Draft.Send)
		case 3:
			err = build(c, messages[0], random.IntN(100), Draft.Queue)
		default:
			n, err = 0, build(c, messages[0], 0, func(d Draft, _ int) error { return d.Cancel() })
		}
		messages = messages[n:]
	}
	return cmp.Or(err, c.CloseWrite())
}

func receiveAnyhow(c *Conn, want [][]byte) error {
	var batch [8]Message
	for round := 0; ; round++ {
		n, err := c.ReceiveBatch(batch[:1+round%len(batch)])
		if err == io.EOF && len(want) == 0 {
			return nil
		}
		if err != nil {
			return fmt.Errorf("with %d messages to go: %w", len(want), err)
		}
		for _, m := range batch[:n] {
			if got, _ := m.Bytes(); len(want) == 0 || !bytes.Equal(got, want[0]) {
				return fmt.Errorf("a wrong message with %d to go", len(want))
			}
			want = want[1:]
		}
		if round%3 == 0 {
			_ = batch[0].Release()
		}
	}
}

func testConcurrentSenders(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	const senders, each = 4, 10
	size := func(i int) int { return 1 + i/(each-1)*large }
	var calls []st.Call
	for id := range byte(senders) {
		calls = append(calls, st.Go(func() (err error) {
			for i := range each {
				err = cmp.Or(err, a.Send(bytes.Repeat([]byte{id}, size(i))))
			}
			return err
		}))
	}
	var seen [senders]int
	for range senders * each {
		m, err := b.Receive()
		st.Must(t, err)
		p, _ := m.Bytes()
		st.Equal(t, "bytes of one sender", bytes.Count(p, p[:1]), size(seen[p[0]]))
		seen[p[0]]++
		st.Must(t, m.Release())
	}
	for _, call := range calls {
		st.Must(t, call.Wait(t))
	}
}

func wantReleased(t *testing.T, errs ...error) {
	t.Helper()
	for _, err := range errs {
		st.WantAny(t, err, ErrReleased)
	}
}

func bytesError(_ []byte, err error) error { return err }

func testReleasedHandles(t *testing.T, l st.Link) {
	a, b := warmPair(t, l)
	wantReleased(t, bytesError(Draft{}.Bytes()), Draft{}.Send(0), bytesError(Message{}.Bytes()), Message{}.Release())
	for _, n := range []int{10, large} {
		d, err := a.Reserve(n)
		st.Must(t, err)
		_, err = a.Reserve(1)
		for _, err := range []error{err, a.Send(nil), a.Flush(), a.CloseWrite()} {
			st.WantAny(t, err, ErrDraftOpen)
		}
		st.WantAny(t, d.Send(n+1), syscall.EINVAL)
		st.WantAny(t, d.Queue(-1), syscall.EINVAL)
		sending := st.Go(func() error { return cmp.Or(d.Send(n), a.Send([]byte("next"))) })
		first, err := b.Receive()
		st.Must(t, err)
		second, err := b.Receive()
		st.Must(t, cmp.Or(err, sending.Wait(t)))

		newer, err := a.Reserve(1)
		st.Must(t, err)
		wantReleased(t, bytesError(d.Bytes()), d.Send(0), d.Queue(0), d.Cancel(), bytesError(first.Bytes()), first.Release())
		st.Equal(t, "length", first.Len(), n)
		st.Must(t, cmp.Or(newer.Cancel(), second.Release())) // the stale handles left them alone
		wantReleased(t, newer.Send(0), bytesError(second.Bytes()), second.Release())
	}
}

func testSizeLimit(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{MaxSize: 100})
	st.Equal(t, "MaxSend", [2]int{a.MaxSend(), b.MaxSend()}, [2]int{100, MaxSize})
	_, tooMuch := a.Reserve(101)
	_, overAll := b.Reserve(MaxSize + 1)
	for _, err := range []error{tooMuch, overAll, a.Send(make([]byte, 101)), a.SendBatch([][]byte{{1}, make([]byte, 101)})} {
		st.WantOpError(t, err, "write", syscall.EMSGSIZE)
	}
	pass(t, a, b, 100)
	inject(t, a, announce(kindBytes, 0, 101), make([]byte, 101))
	st.WantOpError(t, receiveError(b), "read", syscall.EMSGSIZE)
}

func testBatches(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	for i := range byte(10) {
		st.Must(t, build(a, []byte{i}, 0, Draft.Queue))
	}
	st.Must(t, b.SetReadDeadline(soon()))
	st.WantTimeout(t, receiveError(b), "read")
	st.Must(t, cmp.Or(b.SetReadDeadline(time.Time{}), a.Flush()))

	batch := make([]Message, 20)
	n, err := b.ReceiveBatch(batch)
	st.Must(t, err)
	st.Equal(t, "messages", n, 10)
	for i, m := range batch[:n] {
		p, _ := m.Bytes()
		st.Equal(t, "message", string(p), string([]byte{byte(i)}))
	}
	st.Must(t, batch[3].Release())
	wantReleased(t, bytesError(batch[9].Bytes()))
}

// testReadDeadline lets the deadline pass within a header, and within a small and a large body.
func testReadDeadline(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	for _, n := range []int{100, b.MaxInPlace() + 1} {
		p := st.Bytes(n, n)
		whole := append(announce(kindBytes, 0, uint32(n)), p...)
		for _, part := range [][]byte{whole[:3], whole[3:50]} {
			inject(t, a, part)
			st.Must(t, b.SetReadDeadline(soon()))
			st.WantTimeout(t, receiveError(b), "read")
		}
		st.Must(t, b.SetReadDeadline(time.Time{}))
		receiving := st.Go(func() error { return expect(b, p) })
		inject(t, a, whole[50:])
		st.Must(t, receiving.Wait(t))
	}
}

func flood(c *Conn, size int) (err error) {
	for p := make([]byte, size); err == nil; {
		err = c.Send(p)
	}
	return err
}

func testWriteDeadline(t *testing.T, l st.Link) {
	for _, size := range []int{1000, large} {
		a, _ := warmPair(t, l)
		st.Must(t, a.SetWriteDeadline(soon()))
		st.WantTimeout(t, flood(a, size), "write")
		st.Must(t, a.SetWriteDeadline(time.Time{}))
		st.WantAny(t, a.Send(nil), os.ErrDeadlineExceeded)
	}
}

func testCloseWakes(t *testing.T, l st.Link) {
	a, _ := warmPair(t, l)
	receiving, sending := st.Go(func() error { return receiveError(a) }), st.Go(func() error { return flood(a, large) })
	sending.Blocks(t)
	st.Must(t, a.Close())
	st.WantOpError(t, receiving.Wait(t), "read", net.ErrClosed)
	st.WantOpError(t, sending.Wait(t), "write", net.ErrClosed)
	st.WantOpError(t, a.Close(), "close", net.ErrClosed)

	a, b := warmPair(t, l)
	sending = st.Go(func() error { return flood(a, large) })
	sending.Blocks(t)
	st.Must(t, b.Close())
	st.WantAny(t, sending.Wait(t), syscall.ECONNRESET, syscall.EPIPE)
}

func testLoansOutliveClose(t *testing.T, l st.Link) {
	for _, n := range []int{100, large} {
		a, b := warmPair(t, l)
		warm(t, l, b, a, large)
		p := st.Bytes(n, n)
		sending := st.Go(func() error { return a.Send(p) })
		m, err := b.Receive()
		st.Must(t, cmp.Or(err, sending.Wait(t)))
		d, err := b.Reserve(n)
		st.Must(t, cmp.Or(err, b.Close()))
		st.WantEOF(t, receiveError(a)) // a message on loan does not count as unread
		st.Must(t, a.Close())

		space, err := d.Bytes()
		st.Must(t, err)
		clear(space)
		got, err := m.Bytes()
		st.Equal(t, "intact", err == nil && bytes.Equal(got, p), true)
		st.WantAny(t, d.Send(n), net.ErrClosed)
		st.Must(t, m.Release())
	}
}

func testCloseSendsQueue(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	st.Must(t, cmp.Or(build(a, []byte("last"), 0, Draft.Queue), a.Close(), expect(b, []byte("last"))))
	st.WantEOF(t, receiveError(b))

	a, _ = pair(t, l, Config{})
	st.Must(t, build(a, []byte("lost"), 0, Draft.Queue))
	d, err := a.Reserve(1)
	st.Must(t, err)
	st.WantText(t, a.Close(), "were not sent")
	st.Must(t, d.Cancel())
}

func testTruncated(t *testing.T, l st.Link) {
	for _, cut := range [][]byte{{1}, announce(kindBytes, 0, 9), announce(kindBytes, 0, large), frame(kindBytes, flagMore, 7)} {
		a, b := pair(t, l, Config{})
		inject(t, a, cut)
		st.Must(t, a.Close())
		st.WantOpError(t, receiveError(b), "read", io.ErrUnexpectedEOF)
	}
}

func testChecksum(t *testing.T, l st.Link) {
	for _, n := range []int{10, large} {
		a, b := pair(t, l, Config{Checksum: true})
		p, h := st.Bytes(n, n), make([]byte, checkedHeader)
		header{length: uint32(n), kind: kindBytes, sum: a.out.sum(p)}.put(h)
		receiving := st.Go(func() error { return cmp.Or(expect(b, st.Bytes(n, n)), io.EOF) })
		inject(t, a, h, p)
		st.WantEOF(t, receiving.Wait(t))

		receiving = st.Go(func() error { return receiveError(b) })
		p[n-1] ^= 1
		inject(t, a, h, p)
		st.WantOpError(t, receiving.Wait(t), "read", ErrChecksum)
		st.WantAny(t, receiveError(b), ErrChecksum)
	}
}

// testThroughProxy has the sender offer a pool that would bypass the proxy.
func testThroughProxy(t *testing.T, l st.Link) {
	x, left := l.Pair(t)
	right, y := l.Pair(t)
	go io.Copy(left, right) //nolint:errcheck // it ends with the test
	go io.Copy(right, left) //nolint:errcheck // likewise
	a, b := openBoth(t, x, y, Config{}, Config{})
	neverPools(t, a, b)
}

func testForeignPeer(t *testing.T, l st.Link) {
	say := func(p []byte) func(net.Conn) { return func(c net.Conn) { _, _ = c.Write(p) } }
	newer := hello{}.encode()
	newer[4]++
	for want, peer := range map[string]func(net.Conn){
		"in place of a hello":     say([]byte("HTTP/1.1 400 Bad Request\r\n")),
		"upgrade the older one":   say(newer),
		"echoed our hello":        func(c net.Conn) { _, _ = io.CopyN(c, c, helloSize) },
		"closed before its hello": func(c net.Conn) { _ = c.(st.Conn).CloseWrite() },
	} {
		x, y := l.Pair(t)
		go peer(y)
		_, err := Open(t.Context(), x, Config{})
		st.WantText(t, err, want)
		st.WantAny(t, x.Close(), net.ErrClosed)
	}

	x, _ := l.Pair(t)
	ctx, cancel := context.WithDeadline(t.Context(), soon())
	defer cancel()
	_, err := Open(ctx, x, Config{})
	st.WantOpError(t, err, "open", context.DeadlineExceeded)
}

func testNoOtherConnsBytes(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	sending := st.Go(func() error { return build(a, st.Bytes(1, large), 0, Draft.Send) })
	st.Must(t, cmp.Or(expect(b, st.Bytes(1, large)), sending.Wait(t), a.Close(), b.Close()))

	a, _ = pair(t, l, Config{})
	d, err := a.Reserve(large)
	st.Must(t, err)
	p, _ := d.Bytes()
	st.Equal(t, "zeros", bytes.Count(p[:cap(p)], []byte{0}), large)
	st.Must(t, d.Cancel())
}

func testAnnouncedSizeIsFree(t *testing.T, l st.Link) {
	a, b := pair(t, l, Config{})
	const sent = 100_000
	receiving := st.Go(func() error { return receiveError(b) })
	inject(t, a, announce(kindBytes, 0, MaxSize), make([]byte, sent))
	st.Must(t, a.CloseWrite())
	st.WantAny(t, receiving.Wait(t), io.ErrUnexpectedEOF)
	if held := cap(b.in.assembly.bytes); held < sent || held > growth*sent {
		t.Errorf("%d bytes held after %d arrived", held, sent)
	}
}

// testCloseAfterSend has the receiver read only after the sender has closed.
func testCloseAfterSend(t *testing.T, l st.Link) {
	a, b := warmPair(t, l)
	sending := st.Go(func() error { return cmp.Or(a.Send(st.Bytes(1, large)), a.Send(st.Bytes(2, large)), a.Close()) })
	if l.HasRings() {
		st.Must(t, sending.Wait(t))
		st.Eventually(t, "the side channel to end", func() bool {
			b.in.inlet.mu.Lock()
			defer b.in.inlet.mu.Unlock()
			return b.in.inlet.ended
		})
	}
	st.Must(t, cmp.Or(expect(b, st.Bytes(1, large)), expect(b, st.Bytes(2, large))))
	st.WantEOF(t, receiveError(b))
}

// testReceiveThenClose never releases. The leak check of every case does the rest.
func testReceiveThenClose(t *testing.T, l st.Link) {
	for _, c := range []struct{ size, count int }{{5, 1}, {10_000, 1}, {large, 3}, {smallCopy, 3 * firstCopies}} {
		a, b := pair(t, l, Config{})
		p := st.Bytes(c.size, c.size)
		sending := st.Go(func() error { return a.SendBatch(slices.Repeat([][]byte{p}, c.count)) })
		var kept []byte
		for range c.count {
			m, err := b.Receive()
			st.Must(t, err)
			kept, _ = m.Bytes()
		}
		st.Must(t, cmp.Or(sending.Wait(t), b.Close()))
		st.WantEOF(t, receiveError(a))
		st.Must(t, a.Close())
		st.Equal(t, "intact after Close", bytes.Equal(kept, p), true)
	}
}
