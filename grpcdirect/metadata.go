package grpcdirect

import (
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// detailsKey is the trailer in which gRPC carries a status with details.
const detailsKey = "grpc-status-details-bin"

// validate applies gRPC's rules for metadata, which are stricter than
// HTTP/2's. Its errors are statuses.
func validate(md metadata.MD) error {
	for key, values := range md {
		if key == "" {
			return status.Error(codes.Internal, "there is an empty key in the header")
		}
		if key[0] != ':' && !isLegalKey(key) {
			return status.Errorf(codes.Internal, "header key %q contains illegal characters not in [0-9a-z-_.]", key)
		}
		if !strings.HasSuffix(key, "-bin") && slices.ContainsFunc(values, isUnprintable) {
			return status.Errorf(codes.Internal, "header key %q contains value with non-printable ASCII characters", key)
		}
	}
	return nil
}

func isLegalKey(key string) bool {
	for _, c := range []byte(key) {
		if (c < 'a' || c > 'z') && (c < '0' || c > '9') && c != '-' && c != '_' && c != '.' {
			return false
		}
	}
	return true
}

func isUnprintable(value string) bool {
	for _, c := range []byte(value) {
		if c < ' ' || c > '~' {
			return true
		}
	}
	return false
}

func headerTooLarge(limit uint32, setBy string) error {
	return status.Errorf(codes.Internal, "header list size to send violates the maximum size (%d bytes) set by %s", limit, setBy)
}
