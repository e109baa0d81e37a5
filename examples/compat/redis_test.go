//go:build linux

package compat

import (
	"context"
	"net"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

// A redisRig is a client and its server. The server writes each reply before it reads on, so it
// depends on the connection's buffers. The client never retries, so it hides no failure.
type redisRig struct {
	*redis.Client
	mu               sync.Mutex
	dialed, accepted []net.Conn
}

func startRedis(t *testing.T, s stack) *redisRig {
	r, server := new(redisRig), miniredis.RunT(t).Server()
	note := func(list *[]net.Conn, c net.Conn) {
		r.mu.Lock()
		defer r.mu.Unlock()
		*list = append(*list, c)
	}
	r.Client = redis.NewClient(&redis.Options{
		Addr: s.serve(t, func(c net.Conn) {
			note(&r.accepted, c)
			server.ServeConn(c)
		}),
		Dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := s.DialContext(ctx, network, address)
			if err == nil {
				note(&r.dialed, c)
			}
			return c, err
		},
		PoolSize: 20, MaxRetries: -1, DialTimeout: timeout, ReadTimeout: timeout, WriteTimeout: timeout,
	})
	t.Cleanup(func() { r.Close() })
	return r
}

func (r *redisRig) conns() (dialed, accepted []net.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.dialed, r.accepted
}

// fillPool leaves 20 idle connections in the pool.
func (r *redisRig) fillPool(t *testing.T) {
	for range 20 {
		c := r.Conn()
		defer c.Close()
		must(t, c.Ping(t.Context()).Err())
	}
	if idle := r.PoolStats().IdleConns; idle != 0 {
		t.Fatalf("%d connections are idle while all are held", idle)
	}
}

func (r *redisRig) tenCommands(t *testing.T) {
	for i := range int64(10) {
		if n, err := r.Incr(t.Context(), "counter").Result(); n != i+1 || err != nil {
			t.Fatalf("command %d gave %d, %v", i+1, n, err)
		}
	}
}

// readable reports whether a read would return at once, as a pool finds out.
func readable(t *testing.T, c net.Conn) (ready bool) {
	conn, ok := c.(syscall.Conn)
	if !ok {
		t.Fatalf("%T is not a syscall.Conn, so a pool cannot check it", c)
	}
	raw, err := conn.SyscallConn()
	must(t, err)
	must(t, raw.Read(func(fd uintptr) bool {
		_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
		ready = err != syscall.EAGAIN
		return true
	}))
	return ready
}

func TestRedisPoolKeepsHealthyConnections(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := startRedis(t, s)
		r.fillPool(t)
		r.tenCommands(t)
		if dialed, _ := r.conns(); len(dialed) != 20 {
			t.Errorf("the pool dialed %d connections, want 20", len(dialed))
		}
	})
}

func TestRedisPoolDropsDeadConnections(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		r := startRedis(t, s)
		r.fillPool(t)
		dialed, accepted := r.conns()
		for _, c := range accepted {
			must(t, c.Close())
		}
		for _, c := range dialed {
			eventually(t, "the server's close arrives", func() bool { return readable(t, c) })
		}
		r.tenCommands(t)
	})
}

// The client writes 3 MiB of commands before it reads any of the 3 MiB of replies.
func TestRedisDeepPipeline(t *testing.T) {
	onEachStack(t, func(t *testing.T, s stack) {
		const pairs, size = 3000, 1024
		ctx, values := testContext(t), string(randomBytes(pairs*size))
		pipeline := startRedis(t, s).Pipeline()
		var gets []*redis.StringCmd
		for i := range pairs {
			pipeline.Set(ctx, strconv.Itoa(i), values[i*size:][:size], 0)
			gets = append(gets, pipeline.Get(ctx, strconv.Itoa(i)))
		}
		_, err := pipeline.Exec(ctx)
		must(t, err)
		for i, get := range gets {
			if get.Val() != values[i*size:][:size] {
				t.Fatalf("GET %d returned the wrong value", i)
			}
		}
	})
}
