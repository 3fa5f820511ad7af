"""Operations that can run together become one."""
