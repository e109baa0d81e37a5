//go:build linux && (amd64 || arm64) && !race

package mlx5_test

import (
	"testing"

	"github.com/ringlane/ringlane/verbs"
)

func TestDataPathHasNoAllocationOrKernelCall(t *testing.T) {
	for _, blueFlame := range []string{"0", "1"} {
		t.Run("BlueFlame="+blueFlame, func(t *testing.T) {
			t.Setenv("RINGLANE_MLX5_BLUEFLAME", blueFlame)
			b := newBench(t)
			srq := keep(b.pd.CreateSRQ(verbs.SRQConfig{MaxWR: 1}))(t)
			dest := keep(b.pd.CreateAH(verbs.AHAttr{Port: portIB}))(t).Dest(1, 2)
			rc, rcQueue := b.newQP(verbs.QPConfig{Cap: verbs.QPCap{MaxSendWR: 2}})
			ud, udQueue := b.newQP(verbs.QPConfig{Type: verbs.UD, SRQ: srq})
			ring, calls, round := at(b.cqQueue.buf, b.cqQueue.size), b.calls, uint16(0)

			allocations := testing.AllocsPerRun(100, func() {
				sgl := []verbs.SGE{{Addr: 8, Length: 8}}
				_, err1 := rc.PostSend([]verbs.SendWR{{Op: verbs.OpWrite, Inline: inlineSource[:8]}, {Op: verbs.OpFetchAdd, SGL: sgl}})
				_, err2 := ud.PostSend([]verbs.SendWR{{Op: verbs.OpSend, SGL: sgl, Dest: dest}})
				_, err3 := rc.PostRecv([]verbs.RecvWR{{SGL: sgl}})
				_, err4 := srq.PostRecv([]verbs.RecvWR{{SGL: sgl}})
				for _, c := range [...]*completion{
					new(completion).address(cqeSend, cardWrite, rcQueue, 2*round+1),
					new(completion).address(cqeSendError, cardSend, udQueue, 2*round),
					new(completion).address(cqeWriteImm, 0, rcQueue, round),
					new(completion).address(cqeRecv, 0, udQueue, round%2),
				} {
					c[63] |= byte(b.produced / 64 & 1)
					copy(ring[b.produced%64*64:], c[:])
					b.produced++
				}
				var wcs [8]verbs.WC
				n, err5 := b.cq.Poll(wcs[:])
				for _, err := range [...]error{err1, err2, err3, err4, err5, b.cq.Arm()} {
					check(t, err)
				}
				if round++; n != 4 {
					t.Fatalf("polled %d", n)
				}
			})
			if allocations != 0 || b.calls != calls {
				t.Errorf("%v allocations a round, and %d calls to the kernel", allocations, b.calls-calls)
			}
		})
	}
}
