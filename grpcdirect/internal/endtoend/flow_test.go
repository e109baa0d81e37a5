//go:build linux

package endtoend

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect"
)

// settled waits until a counter is above zero and has stood still through some round trips.
func settled(t *testing.T, c client, counter *atomic.Int64) (n int64) {
	eventually(t, "the sender has stopped", func() bool {
		n = counter.Load()
		for range 20 {
			c.call(t)
		}
		return n > 0 && n == counter.Load()
	})
	return n
}

func TestSlowStreamHoldsUpNoOther(t *testing.T) {
	noLeaks(t)
	for _, size := range []int{1000, 1 << 20} {
		var down, up atomic.Int64
		resume := make(chan struct{})
		count := (4 << 20) / size
		pump := func(sent *atomic.Int64, send func(*pb.Payload) error) error {
			for range count {
				if err := send(payload(size)); err != nil {
					return err
				}
				sent.Add(int64(size))
			}
			return nil
		}
		c, _ := rig{}.start(t, &service{duplex: func(stream duplexServer) error {
			sent := inBackground(func() error {
				return pump(&down, func(p *pb.Payload) error { return stream.Send(&pb.StreamingOutputCallResponse{Payload: p}) })
			})
			<-resume
			for range count {
				if _, err := stream.Recv(); err != nil {
					return err
				}
			}
			return <-sent
		}})
		stream := must(c.FullDuplexCall(testContext(t)))
		sent := inBackground(func() error {
			return pump(&up, func(p *pb.Payload) error { return stream.Send(&pb.StreamingOutputCallRequest{Payload: p}) })
		})
		for _, counter := range []*atomic.Int64{&down, &up} {
			if n := settled(t, c, counter); n > int64(256<<10+size) {
				t.Errorf("%d bytes were sent to a receiver that reads nothing", n)
			}
		}
		must(c.UnaryCall(testContext(t), &pb.SimpleRequest{Payload: payload(2 << 20)}))
		close(resume)
		for range count {
			if got := must(stream.Recv()).GetPayload(); string(got.GetBody()) != string(payload(size).GetBody()) {
				t.Fatal("a message was altered")
			}
		}
		check(t, receive(t, sent))
		finishStream(t, stream)
	}
}

func TestWindowGrowsForAFastReceiver(t *testing.T) {
	noLeaks(t)
	for _, static := range []bool{false, true} {
		const size = 300 << 10
		var sent atomic.Int64
		var r rig
		if static {
			r.client = []grpc.DialOption{grpcdirect.WithStaticStreamWindowSize(128 << 10)}
		}
		c, _ := r.start(t, &service{duplex: func(stream duplexServer) error {
			for {
				if _, err := stream.Recv(); err != nil {
					return err
				}
				if err := stream.Send(&pb.StreamingOutputCallResponse{Payload: payload(size)}); err != nil {
					return err
				}
				sent.Add(1)
			}
		}})
		stream := must(c.FullDuplexCall(testContext(t)))
		for i := range 9 {
			if check(t, stream.Send(&pb.StreamingOutputCallRequest{})); i == 0 {
				must(stream.Recv())
			}
		}
		want := map[bool]int64{false: 3, true: 2}[static] // after the first, 512 KiB of credit or 128
		eventually(t, "the window is full", func() bool { return sent.Load() >= want })
		if n := settled(t, c, &sent); n != want {
			t.Errorf("static %v: %d messages were sent, want %d", static, n, want)
		}
	}
}

// TestBlockedHandlerDelaysNoOther blocks a method that has always been quick,
// which the goroutine that reads the connection therefore runs itself.
func TestBlockedHandlerDelaysNoOther(t *testing.T) {
	noLeaks(t)
	entered, release := make(chan struct{}), make(chan struct{})
	c, _ := rig{}.start(t, &service{unary: func(_ context.Context, r *pb.SimpleRequest) error {
		if r.GetFillUsername() {
			entered <- struct{}{}
			<-release
		}
		return nil
	}})
	var blocked []<-chan error
	for range 20 {
		c.warmUp(t)
		blocked = append(blocked, inBackground(func() error {
			_, err := c.UnaryCall(testContext(t), &pb.SimpleRequest{FillUsername: true})
			return err
		}))
		c.call(t)
		receive(t, entered)
	}
	close(release)
	for _, result := range blocked {
		check(t, receive(t, result))
	}
}

// TestLoneCallerIsInterrupted ends calls whose caller is itself reading the connection.
func TestLoneCallerIsInterrupted(t *testing.T) {
	noLeaks(t)
	for _, r := range []rig{{}, {plainTCP: true}, {tls: true}} {
		cancels, ended := make(chan func(), 1), make(chan error, 1)
		c, _ := r.start(t, &service{unary: func(ctx context.Context, r *pb.SimpleRequest) error {
			if r.GetFillUsername() {
				(<-cancels)()
				<-ctx.Done()
				ended <- ctx.Err()
			}
			return nil
		}})
		for range 3 {
			c.warmUp(t)
			ctx, cancel := context.WithCancel(context.Background())
			cancels <- cancel
			_, err := c.UnaryCall(ctx, &pb.SimpleRequest{FillUsername: true})
			wantStatus(t, err, codes.Canceled, "context canceled")
			if err := receive(t, ended); err != context.Canceled {
				t.Errorf("the handler saw %v", err)
			}

			c.warmUp(t)
			ctx, cancel = context.WithTimeout(context.Background(), 5*time.Millisecond)
			stream, err := c.FullDuplexCall(ctx)
			if err == nil {
				_, err = stream.Recv()
			}
			wantStatus(t, err, codes.DeadlineExceeded, "deadline exceeded")
			cancel()
		}
	}
}

func TestMaxConcurrentStreams(t *testing.T) {
	noLeaks(t)
	const limit = 3
	var running atomic.Int64
	release := make(chan struct{})
	c, _ := rig{server: []grpc.ServerOption{grpcdirect.MaxConcurrentStreams(limit)}}.start(t, &service{duplex: func(duplexServer) error {
		running.Add(1)
		<-release // whether or not the call is cancelled
		return nil
	}})
	for range limit {
		ctx, cancel := context.WithCancel(context.Background())
		stream := must(c.FullDuplexCall(ctx))
		cancel()
		_, err := stream.Recv()
		wantStatus(t, err, codes.Canceled, "")
	}
	eventually(t, "the handlers run", func() bool { return running.Load() == limit })
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Millisecond)
	defer cancel()
	_, err := c.FullDuplexCall(ctx)
	wantStatus(t, err, codes.DeadlineExceeded, "")

	var callers sync.WaitGroup
	for range 10 * limit {
		callers.Go(func() {
			if _, err := c.UnaryCall(testContext(t), &pb.SimpleRequest{}); err != nil {
				t.Error(err)
			}
		})
	}
	close(release)
	callers.Wait()
}

// TestCancellationIsNeverAMessage cancels calls whose handlers are busy receiving.
func TestCancellationIsNeverAMessage(t *testing.T) {
	noLeaks(t)
	ended := make(chan error)
	c, _ := rig{}.start(t, &service{duplex: func(stream duplexServer) error {
		for {
			if r, err := stream.Recv(); err != nil || r.GetPayload() == nil {
				ended <- err
				return nil
			}
		}
	}})
	for i := range 200 {
		ctx, cancel := context.WithCancel(context.Background())
		stream := must(c.FullDuplexCall(ctx))
		for range i {
			check(t, stream.Send(&pb.StreamingOutputCallRequest{Payload: payload(1)}))
		}
		cancel()
		check(t, stream.CloseSend())
		wantStatus(t, receive(t, ended), codes.Canceled, "")
	}
}

// A freezer is a listener whose connections can stop moving, as if their process had been stopped.
type freezer struct {
	net.Listener
	frozen   atomic.Bool
	accepted atomic.Int64
}

type freezingConn struct {
	net.Conn
	frozen *atomic.Bool
	closed chan struct{}
	close  sync.Once
}

func (f *freezer) Accept() (net.Conn, error) {
	conn, err := f.Listener.Accept()
	if err != nil {
		return nil, err
	}
	f.accepted.Add(1)
	return &freezingConn{Conn: conn, frozen: &f.frozen, closed: make(chan struct{})}, nil
}

func (c *freezingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.frozen.Load() {
		<-c.closed
	}
	return n, err
}

func (c *freezingConn) Close() error {
	c.close.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

func TestDeadlinesHoldAgainstAFrozenServer(t *testing.T) {
	noLeaks(t)
	for _, r := range []rig{{}, {tls: true}} {
		l := &freezer{Listener: must(net.Listen("tcp", "127.0.0.1:0"))}
		r.serveOn(t, l, &service{})
		c := r.dial(t, l.Addr().String())
		c.warmUp(t)
		l.frozen.Store(true)
		check(t, receive(t, inBackground(func() error {
			for i := range 100 { // enough to fill the socket
				ctx, cancel := context.WithTimeout(context.Background(), 2*time.Millisecond)
				_, err := c.UnaryCall(ctx, &pb.SimpleRequest{Payload: payload([]int{10, 10_000, 1 << 20}[i%3])})
				if cancel(); status.Code(err) != codes.DeadlineExceeded {
					return fmt.Errorf("call %d: %w", i, err)
				}
			}
			return c.ours.Close()
		})))
	}
}

// TestMixedLoad has callers come and go, so that the turn to read keeps changing hands.
func TestMixedLoad(t *testing.T) {
	noLeaks(t)
	for seed, r := range []rig{{}, {plainTCP: true}, {tls: true}} {
		r.server = []grpc.ServerOption{grpcdirect.MaxConcurrentStreams(8)}
		c, _ := r.start(t, &service{unary: func(_ context.Context, r *pb.SimpleRequest) error {
			time.Sleep(time.Duration(r.GetResponseSize()))
			return nil
		}})
		for round, callers := range []int{1, 2, 1, 24, 1, 3} {
			var running sync.WaitGroup
			for i := range callers {
				running.Go(func() {
					random := rand.New(rand.NewPCG(uint64(seed), uint64(100*round+i)))
					for range 300 / callers {
						if err := randomCall(c, random); err != nil {
							t.Errorf("seed %d, round %d, caller %d: %v", seed, round, i, err)
							return
						}
					}
				})
			}
			running.Wait()
		}
	}
}

func randomCall(c client, random *rand.Rand) (err error) {
	timeout, size := patience, random.IntN(100)
	var options []grpc.CallOption
	request := &pb.SimpleRequest{}
	if random.IntN(20) == 0 {
		timeout = time.Duration(random.IntN(500_000))
	}
	switch random.IntN(50) {
	case 0, 1, 2:
		size = randomSize(random)
	case 3:
		options = append(options, grpc.UseCompressor("identity"))
	case 4:
		request.ResponseSize = random.Int32N(3_000_000)
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if random.IntN(20) > 0 {
		request.Payload = payload(size)
		var reply *pb.SimpleResponse
		if reply, err = c.UnaryCall(ctx, request, options...); err == nil && string(reply.GetPayload().GetBody()) != string(request.GetPayload().GetBody()) {
			return errors.New("the echo differs")
		}
	} else {
		var stream duplexClient
		stream, err = c.FullDuplexCall(ctx, options...)
		for i := 0; i < 5 && err == nil; i++ {
			err = roundTrip(stream, size+i)
		}
		if err == io.EOF {
			_, err = stream.Recv()
		}
	}
	if timeout < patience && status.Code(err) == codes.DeadlineExceeded {
		return nil
	}
	return err
}
